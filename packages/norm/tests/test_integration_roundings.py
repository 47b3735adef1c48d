"""The README's options reproduce each family's roundings.

PyTorch's rstd can differ from ours in its last bit, which changes a rare bfloat16 result.
The other rounding changes about a quarter of them.
"""

import importlib

import pytest
import torch

from samebits.core.testing import normal
from samebits.norm import gated_rms_norm, layer_norm, rms_norm

WIDTH = 128
DIFFUSERS = "diffusers.models.normalization"
X, GATE = normal((2, 512, WIDTH), 0, std=3.0, dtype=torch.bfloat16)


def assert_only_this_rounding_matches(module, function, rounding, *inputs, **options):
    module = module.bfloat16().requires_grad_(False)
    for seed, parameter in enumerate(module.parameters(), 1):
        parameter.copy_(normal((WIDTH,), seed))
    for each in ("once", "eager"):
        ours = function(*inputs, **dict(module.named_parameters()), rounding=each, **options)
        differing = (ours != module(*inputs)).float().mean()
        assert differing < 1e-3 if each == rounding else differing > 0.1


def norm_of(family, name):
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)


@pytest.mark.parametrize(
    ("family", "name", "rounding", "offset"),
    [
        ("llama", "LlamaRMSNorm", "eager", 0),
        ("qwen3", "Qwen3RMSNorm", "eager", 0),
        ("phi3", "Phi3RMSNorm", "eager", 0),
        ("kimi_linear", "KimiLinearRMSNorm", "eager", 0),
        ("olmo2", "Olmo2RMSNorm", "once", 0),
        ("gpt_oss", "GptOssRMSNorm", "once", 0),
        ("gemma3", "Gemma3RMSNorm", "once", 1),
        ("qwen3_next", "Qwen3NextRMSNorm", "once", 1),
        ("qwen3_5", "Qwen3_5RMSNorm", "once", 1),
    ],
)
def test_transformers(family, name, rounding, offset):
    module = norm_of(family, name)(WIDTH)
    assert_only_this_rounding_matches(module, rms_norm, rounding, X, weight_offset=offset)


@pytest.mark.parametrize(
    ("family", "name", "rounding", "activation"),
    [
        ("qwen3_next", "Qwen3NextRMSNormGated", "eager", "silu"),
        ("qwen3_5", "Qwen3_5RMSNormGated", "eager", "silu"),
        ("kimi_linear", "KimiLinearRMSNormGated", "once", "sigmoid"),
    ],
)
def test_gated(family, name, rounding, activation):
    module = norm_of(family, name)(WIDTH)
    assert_only_this_rounding_matches(
        module, gated_rms_norm, rounding, X, GATE, activation=activation
    )


def test_olmo():
    assert (layer_norm(X) != norm_of("olmo", "OlmoLayerNorm")(WIDTH)(X)).float().mean() < 1e-3


@pytest.mark.parametrize(
    ("library", "name", "options", "function", "rounding"),
    [
        ("torch.nn", "RMSNorm", {"eps": 1e-6}, rms_norm, "once"),
        ("torch.nn", "LayerNorm", {}, layer_norm, "once"),
        (DIFFUSERS, "FP32LayerNorm", {}, layer_norm, "once"),
        (DIFFUSERS, "RMSNorm", {"eps": 1e-6, "bias": True}, rms_norm, "eager"),
        (DIFFUSERS, "MochiRMSNorm", {"eps": 1e-6}, rms_norm, "once"),
    ],
)
def test_torch_and_diffusers(library, name, options, function, rounding):
    module = getattr(importlib.import_module(library), name)(WIDTH, **options)
    assert_only_this_rounding_matches(module, function, rounding, X)
