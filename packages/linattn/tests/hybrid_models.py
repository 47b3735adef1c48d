"""Tiny hybrid models, for the tests of the transformers patch."""

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from samebits.core.testing import integers

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.2,
}
GDN = {
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
FAMILIES = {
    "qwen3_5_text": GDN,
    "qwen3_next": GDN | {"mlp_only_layers": [0, 1]},
    "olmo_hybrid": GDN,
    "kimi_linear": {"linear_num_heads": 2, "linear_head_dim": 32, "first_k_dense_replace": 2}
    | dict.fromkeys(["kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
}
# The lower bounds' session runs these tests on a transformers from before some of the families.
VERSION = Version(transformers.__version__).release[:2]
FIRST_VERSIONS = {"olmo_hybrid": (5, 15), "kimi_linear": (5, 17)}
FAMILIES = {name: x for name, x in FAMILIES.items() if FIRST_VERSIONS.get(name, (5, 5)) <= VERSION}
each_family = pytest.mark.parametrize("family", FAMILIES)


def since(*version):
    """For a test of something that an earlier transformers doesn't have."""
    return lambda test: test if version <= VERSION else None


def tiny(family="qwen3_5_text", device="cpu", changes=None, **options):
    torch.manual_seed(0)
    sizes, on_gpu = SIZES | FAMILIES[family] | (changes or {}), torch.device(device).type == "cuda"
    if on_gpu:  # real models' heads and dtype, for the kernels that they get
        sizes |= {name: 128 for name in sizes if name.startswith("linear") and "dim" in name}
    config = AutoConfig.for_model(family, **sizes)
    model = AutoModelForCausalLM.from_config(config, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-4)  # so that a state outlasts a chunk
    return model.to(device, torch.bfloat16 if on_gpu else torch.float32)


def tokens_and_mask(length, device="cpu", paddings=(0, 5)):
    mask = torch.arange(length) >= torch.tensor(paddings)[:, None]
    return ((1 + integers(mask.shape, 0, high=31)) * mask).to(device), mask.long().to(device)


def new_cache(model):
    return DynamicCache(config=model.config)


def logits(model, tokens, cache=None, **options):
    return model(tokens, past_key_values=cache, **options).logits


def linear_layer(model):
    return next(module for module in model.modules() if hasattr(module, "conv1d"))
