"""Two layers of real models under a mixed load, beside stock vLLM."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.v1.core.sched.scheduler import Scheduler

from samebits.core import use_backend
from samebits.core.testing import assert_same_bits, integers

from .checkpoints import load
from .engines import OPTIONS, engine, requests, sampled_logprobs, training_logprobs, watch

QWEN3 = {"head_dim": 128, "num_attention_heads": 32}
WIDTHS = {
    "qwen3": QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8},
    "qwen3_moe": QWEN3 | {"hidden_size": 2048, "num_key_value_heads": 4, "num_experts": 128},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
}
# Room for about 15,000 tokens, or a hybrid's 60,000 less its states: too little for them all.
CACHE_BYTES = {"qwen3": 1 << 27, "qwen3_moe": 1 << 26, "qwen3_5_text": 1 << 28}
LOAD = {
    "max_model_len": 4096,
    "max_num_seqs": 48,
    "max_num_batched_tokens": 1500,
    "block_size": None,
    "skip_tokenizer_init": True,
}


def mixed_load():
    """64 requests, in groups of 4 that share a prompt. Some cross attention's segments."""
    lengths = [1, 17, 63, 64, 200, 511, 900, 1000, 1023, 1025, 1500, 1700, 1990, 2048, 2500, 3000]
    distinct = [1 + integers((n,), at, high=32000) for at, n in enumerate(lengths)]
    prompts = [x for x in distinct for _ in range(2)] * 2  # a neighbour's pages are still cached
    temperatures = [(0.7, 1.0, 1.2)[at % 3] for at in range(len(prompts))]
    new_tokens = [100 + 2 * at for at in range(len(prompts))]
    return requests(prompts, temperature=temperatures, max_tokens=new_tokens), temperatures


def in_stock_vllm(options, batch, path):
    path.write_bytes(pickle.dumps((OPTIONS | options, batch)))
    script = Path(__file__).with_name("stock_vllm.py")
    subprocess.run(
        [sys.executable, script, path], env=os.environ | {"SAMEBITS_VLLM": "0"}, check=True
    )
    return pickle.loads(path.read_bytes())


@pytest.mark.gpu
@pytest.mark.parametrize("family", WIDTHS)
def test_ten_thousand_logprobs(family, tmp_path, device):
    folder = str(tmp_path / "model")
    config = AutoConfig.for_model(family, **WIDTHS[family], vocab_size=32768, num_hidden_layers=2)
    with device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    trainer, (batch, temperatures) = load(folder, device), mixed_load()

    def compare(outputs):
        pairs = zip(outputs, temperatures, strict=True)
        trained = [training_logprobs(trainer, [output], t) for output, t in pairs]
        return sampled_logprobs(outputs), torch.cat(trained)

    options = LOAD | {"kv_cache_memory_bytes": CACHE_BYTES[family]}
    with use_backend("cuda"), watch(Scheduler, "_preempt_request") as preempt:
        with engine(folder, **options) as llm:
            outputs = llm.generate(*batch, use_tqdm=False)
        sampled, trained = compare(outputs)
    assert preempt.called
    assert len(sampled) >= 10_000
    assert any(x.num_cached_tokens for x in outputs)
    assert_same_bits(sampled, trained)

    sampled, trained = compare(in_stock_vllm(options | {"model": folder}, batch, tmp_path / "call"))
    assert (sampled != trained).float().mean() > 0.5
