"""The two roundings, against each other, eager PyTorch and the models that ship the variants."""

import importlib
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from samebits.core.testing import assert_same_bits, normal
from samebits.swiglu import oracle, packed_swiglu, silu, swiglu
from samebits.swiglu.benchmarks import GPT_OSS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LATE_LIMIT = {"limit": 7.0, "limit_after_silu": True}


def sample(dtype, device, size=2**15):
    return [normal((size,), seed, std=3.0, dtype=dtype).to(device) for seed in (1, 2, 3)]


def evaluate(run, gate, up, upstream):
    leaves = [gate.detach().requires_grad_(), up.detach().requires_grad_()]
    result = run(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, upstream)


def agreement(a, b):
    return (a == b).double().mean().item()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("options", [{}, {"limit": 5.3}, LATE_LIMIT, GPT_OSS], ids=str)
def test_eager_rounding_matches_pytorch(options, dtype, backend, device):
    inputs = sample(dtype, device)
    ours = evaluate(partial(swiglu, rounding="eager", **options), *inputs)
    theirs = evaluate(partial(oracle.swiglu, **options), *inputs)
    result, grad_gate, grad_up = map(agreement, ours, theirs)
    assert min(result, grad_up) >= 0.999
    if "alpha" not in options:  # PyTorch rounds each term of that gradient, and we don't
        assert grad_gate >= 0.999


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_eager_rounding_matches_pytorch_on_every_gate(dtype, backend, device):
    gate = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    gate = gate[gate.isfinite()]
    up = sample(dtype, device, len(gate))[0]
    assert agreement(swiglu(gate, up, rounding="eager"), oracle.swiglu(gate, up)) >= 0.999


def test_the_roundings_differ_on_about_a_quarter_of_bfloat16_values(backend, device):
    gate, up = (normal((2**14,), seed, dtype=BF16).to(device) for seed in (1, 2))
    assert 0.70 < agreement(swiglu(gate, up), swiglu(gate, up, rounding="eager")) < 0.76


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_the_functions_compose(dtype, backend, device):
    gate, up, _ = sample(dtype, device, 2048)
    unrounded = swiglu(gate, up, out_dtype=FP32)
    assert_same_bits(unrounded, silu(gate, out_dtype=FP32) * up.float())
    assert_same_bits(unrounded, swiglu(gate.float(), up.float()))
    assert_same_bits(unrounded.to(dtype), swiglu(gate, up, out_dtype=dtype))
    assert_same_bits(swiglu(gate, up, rounding="eager"), silu(gate) * up)
    wide = swiglu(gate, up, rounding="eager", out_dtype=FP32)
    assert_same_bits(wide, silu(gate).float() * up.float())


@pytest.mark.parametrize("rounding", ["once", "eager"])
def test_a_limit_that_is_never_reached_changes_nothing(rounding, backend, device):
    inputs = sample(BF16, device, 2048)
    inputs[0][:3], inputs[1][3] = torch.tensor([-150.0, -3000.0, -0.0]), -0.0
    plain = evaluate(partial(swiglu, rounding=rounding), *inputs)
    for limit in (1000.0, 1e300):
        limited = partial(swiglu, rounding=rounding, limit=limit)
        assert_same_bits(evaluate(limited, *inputs), plain)


@pytest.mark.parametrize(
    ("model", "experts", "options"),
    [
        ("gpt_oss", "GptOssExperts", {"interleaved": True, **GPT_OSS}),
        ("deepseek_v4", "DeepseekV4Experts", {"limit": 7.0}),
        ("step3p7", "Step3p7Experts", LATE_LIMIT),
    ],
)
@pytest.mark.peers
def test_variants_match_the_models_in_transformers(model, experts, options):
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    layer = SimpleNamespace(alpha=1.702, limit=7.0, act_fn=torch.nn.SiLU())
    gate_up = normal((16, 2048), 4, std=5.0, dtype=BF16)
    theirs = getattr(module, experts)._apply_gate(layer, gate_up)
    assert agreement(packed_swiglu(gate_up, rounding="eager", **options), theirs) >= 0.999


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("rounding", ["once", "eager"])
def test_random_bits_match_the_reference(rounding, dtype, kernels, device):
    """Every 16-bit gate many times, with subnormal, overflowing and NaN products among them."""
    generator = torch.Generator(device).manual_seed(0)
    bits = torch.randint(256, (3, 2**22), dtype=torch.uint8, device=device, generator=generator)
    inputs = bits.view(dtype).unbind()
    for options in ({}, LATE_LIMIT, GPT_OSS):
        run = partial(swiglu, rounding=rounding, **options)
        expected = evaluate(partial(run, backend="reference"), *inputs)
        assert_same_bits(evaluate(run, *inputs), expected, label=str(options))
