"""Tiny random models of each family, and ways to run them."""

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from samebits.core.testing import assert_same_bits, integers
from samebits.models import patch

VOCABULARY, WINDOW = 96, 6
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 168,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.06,
}
HEADS = {"head_dim": 64}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 40, "num_experts": 8}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
GDN = HYBRID | HEADS | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
GDN |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": HEADS | {"sliding_window": WINDOW},
    "qwen2": {},
    "qwen3": HEADS,
    "gemma3_text": HEADS | SLIDING | {"query_pre_attn_scalar": 64},
    "phi3": {"partial_rotary_factor": 0.75},
    "olmo": {"clip_qkv": 1.5},
    "olmo2": {},
    "mixtral": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "qwen3_moe": HEADS | EXPERTS | {"norm_topk_prob": True},
    "gpt_oss": HEADS | SLIDING | {"num_experts_per_tok": 2, "num_local_experts": 4},
    "qwen3_next": GDN | EXPERTS | {"shared_expert_intermediate_size": 40},
    "qwen3_5_text": GDN | {"rope_parameters": MROPE | {"mrope_section": [3, 3, 2]}},
    "kimi_linear": HYBRID
    | LATENT
    | {"linear_num_heads": 2, "linear_head_dim": 64, "num_key_value_heads": 2}
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
}
# The lower bound's transformers is from before Kimi Linear.
FAMILIES = {name: sizes for name, sizes in FAMILIES.items() if name in CONFIG_MAPPING}
each_family = pytest.mark.parametrize("family", FAMILIES)
# Between them these have every kind of part.
KINDS = ("gemma3_text", "gpt_oss", "qwen3_next")
each_kind = pytest.mark.parametrize("family", KINDS)


def tiny(family="llama", device="cpu", dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-4, -2)  # so that a state outlasts a chunk
        elif parameter.ndim == 1 or name.endswith("bias"):  # else they would be 0 or 1
            parameter.data += torch.randn_like(parameter) / 8
    return model.to(device, dtype).eval()


def patched(*args, **kwargs):
    model = tiny(*args, **kwargs)
    patch(model, on_uncovered="raise")
    return model


def fsdp1(model):
    """As verl's default strategy wraps it: without the original parameters."""
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({type(model.model.layers[0])}),
        mixed_precision=MixedPrecision(torch.bfloat16, torch.float32, torch.float32),
        device_id=model.device,
    )


def sequences(*lengths, device="cpu"):
    return [1 + integers((n,), at, high=VOCABULARY - 1).to(device) for at, n in enumerate(lengths)]


def padded(rows, side="left", length=None):
    """The ids and the mask."""
    length = length or max(map(len, rows))
    pads = [(length - len(x), 0) if side == "left" else (0, length - len(x)) for x in rows]
    ids = torch.stack([torch.nn.functional.pad(x, pad) for x, pad in zip(rows, pads, strict=True)])
    return ids, (ids != 0).long()


@torch.no_grad()
def alone(model, rows):
    """Each row's logits from a pass of its own, joined."""
    return torch.cat([model(x[None], use_cache=False).logits[0] for x in rows])


def assert_exact(model, logits, ids):
    """`logits` are `[B, T, V]`, for ids that are 0 at padding."""
    assert_same_bits(logits.detach()[ids != 0], alone(model, [x[x != 0] for x in ids]))


def generate(model, ids, mask, tokens=12, **options):
    torch.manual_seed(1)
    options = {
        "do_sample": True,
        "top_k": 0,
        "suppress_tokens": [0],
        "disable_compile": True,
    } | options
    return model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=tokens,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def rollout_and_training(model, ids, mask, **options):
    """The logits of `generate`, and those of the same tokens in one pass without position_ids."""
    sampled = generate(model, ids, mask, **options)
    rollout, tokens = torch.stack(sampled.logits, 1), sampled.sequences
    training = model(tokens, attention_mask=(tokens != 0).long(), use_cache=False).logits
    return rollout, training[:, -rollout.shape[1] - 1 : -1].detach().float()
