"""Turning the plug-in on, and what it refuses before an engine starts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import vllm
from transformers import GPT2Config
from vllm import EngineArgs

from samebits.vllm import register

from .engines import OPTIONS

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
CONNECTOR = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("qwen3_moe")


def configure(folder, **options):
    return EngineArgs(model=folder, **OPTIONS | options).create_engine_config()


def refusal(option):
    return pytest.raises(ValueError, match=f"(?s)SAMEBITS_VLLM=1 can't.*\n  {option}[.a-z_]*: ")


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "fp8"},
        {"dtype": "float32"},
        {"kv_cache_dtype": "fp8"},
        {"mamba_ssm_cache_dtype": "float16"},
        {"kv_transfer_config": vllm.config.KVTransferConfig(**CONNECTOR)},
        {"kv_offloading_size": 1.0},
        {"speculative_config": NGRAM},
        {"enable_lora": True},
        {"masked_token_ids": [3]},
        {"load_format": "mistral"},
        {"weight_transfer_config": {"backend": "sharded_rdt"}},
        {"enable_prompt_embeds": True},
        {"pipeline_parallel_size": 2},
        {"data_parallel_size": 2},
        {"enable_expert_parallel": True},
        {"decode_context_parallel_size": 2, "tensor_parallel_size": 4},
        {"model_impl": "transformers"},
        {"runner": "pooling"},
        {"attention_backend": "TRITON_ATTN"},
        {"cpu_offload_gb": 1},
        {"compilation_config": {"mode": 3}},
        {"compilation_config": {"cudagraph_mode": "PIECEWISE"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_is_refused_by_name(options, folder):
    with refusal(next(iter(options))):
        configure(folder, **options)


def test_a_quantised_checkpoint_is_refused(checkpoint):
    config = Path(checkpoint("qwen3"), "config.json")
    fp8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | fp8))
    with refusal("quantization"):
        configure(str(config.parent))


def test_a_runner_without_the_samplers_hook_is_refused(folder, monkeypatch):
    platform = type(vllm.platforms.current_platform)
    monkeypatch.setattr(platform, "uses_standalone_cpu_model_runner", lambda _: True)
    with refusal("device"):
        configure(folder)


def test_another_architecture_is_refused(tmp_path):
    GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path)
    with refusal("model"):
        configure(str(tmp_path), skip_tokenizer_init=True)


def test_another_version_is_refused_each_time(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.24.0")
    monkeypatch.setattr(vllm.plugins, "plugins_loaded", False)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"needs vLLM 0\.35.*got 0\.24\.0"):
            EngineArgs()


def test_a_misspelt_setting_is_refused(monkeypatch):
    monkeypatch.setenv("SAMEBITS_VLLM", "true")
    monkeypatch.setattr(vllm.plugins, "plugins_loaded", True)
    with pytest.raises(ValueError, match="SAMEBITS_VLLM must be 0 or 1, got 'true'"):
        register()


def test_without_the_variable_nothing_changes():
    program = """
import sys, vllm
vllm.EngineArgs()
print(*sorted(x for x in sys.modules if x.startswith("samebits.")))
print(vllm.ModelRegistry.models["Qwen3ForCausalLM"].module_name)
"""
    without = {name: x for name, x in os.environ.items() if name != "SAMEBITS_VLLM"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=without, text=True)
    assert printed.splitlines()[-2:] == ["samebits.vllm", "vllm.model_executor.models.qwen3"]
