"""The bounds that README.md states, element by element against float64."""

import math
from functools import partial

import pytest
import torch

from samebits.core.numerics import f32
from samebits.core.testing import assert_same_bits, integers, normal
from samebits.swiglu import oracle, silu, swiglu
from samebits.swiglu.benchmarks import GPT_OSS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
U = 2.0**-24
TINY = 2.0**-149
FORMULAS = {
    "plain": {},
    "gpt-oss": GPT_OSS,
    "limit": {"limit": 10.0},
    "late limit": {"limit": 7.0, "limit_after_silu": True},
}


def finite_gates(dtype):
    """Every one of a 16-bit type. In float32, random bits and a dense sample of the curve."""
    if dtype == FP32:
        anywhere = (integers((2**14,), 1, high=2**32) - 2**31).int().view(FP32)
        gates = torch.cat([anywhere, normal((2**15,), 2, std=6.0), normal((2**14,), 3, std=50.0)])
    else:
        gates = torch.arange(-(2**15), 2**15).short().view(dtype)
    return gates[gates.isfinite()]


def ulp(exact, dtype):
    info = torch.finfo(dtype)
    return torch.exp2(torch.frexp(exact.abs().clamp(min=info.tiny)).exponent - 1.0) * info.eps


def evaluate(run, inputs, upstream):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = run(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, upstream)


def assert_rounds_from_within(actual, exact, allowed):
    """`actual` is the rounding of a number within `allowed` of `exact`."""
    low, high = ((exact + side * allowed).to(actual.dtype) for side in (-1, 1))
    wrong = ~((low <= actual.cpu()) & (actual.cpu() <= high))
    assert not wrong.any(), (actual.cpu()[wrong][:4], exact[wrong][:4])


def slope_scale(z):
    """The slope with its two terms' sizes added, since they cancel near z = -1.28."""
    return torch.sigmoid(z) * (1 + z.abs() * torch.sigmoid(-z))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_silu_of_every_gate(dtype, backend, device):
    x = finite_gates(dtype)
    upstream = normal(x.shape, 4, dtype=dtype)
    result, grad = evaluate(silu, [x.to(device)], upstream.to(device))
    x, upstream = x.double(), upstream.double()
    exact, exact_grad = evaluate(oracle.silu, [x], upstream)
    assert_rounds_from_within(result, exact, 3.2 * U * exact.abs() + TINY / 2)
    assert_rounds_from_within(grad, exact_grad, (6 * U * slope_scale(x) + TINY) * upstream.abs())


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("formula", FORMULAS)
def test_swiglu_of_every_gate(formula, dtype, backend, device):
    options = FORMULAS[formula]
    gate = finite_gates(dtype)
    up, upstream = (normal(gate.shape, seed, std=4.0, dtype=dtype) for seed in (5, 6))
    result, grad_gate, grad_up = evaluate(
        partial(swiglu, **options), [gate.to(device), up.to(device)], upstream.to(device)
    )

    gate, up, upstream = gate.double(), up.double(), upstream.double()
    alpha, limit = f32(options.get("alpha", 1.0)), options.get("limit", math.inf)
    exact, exact_gate, exact_up = evaluate(
        partial(oracle.swiglu, **options | {"alpha": alpha}), [gate, up], upstream
    )
    z = alpha * gate.clamp(-200.0, limit)
    extra = (z.abs() if alpha != 1.0 else 0.0) + ("up_offset" in options)
    factor = (up.clamp(-limit, limit) + options.get("up_offset", 0.0)).abs()
    assert_rounds_from_within(result, exact, (3.2 + extra) * U * exact.abs() + TINY * factor)
    allowed = (3.2 + extra) * U * exact_up.abs() + TINY * upstream.abs()
    assert_rounds_from_within(grad_up, exact_up, allowed)
    allowed = ((7 + extra) * U * slope_scale(z) + TINY) * (upstream * factor).abs()
    assert_rounds_from_within(grad_gate, exact_gate, allowed)


def test_float32_is_within_four_ulp(backend, device):
    gate = finite_gates(FP32)
    exact_silu = oracle.silu(gate.double())
    # Just under a power of two, an ulp is the smallest share of the result.
    up = (1.9999 / exact_silu).float()
    exact = exact_silu * up.double()
    is_normal = (exact_silu.abs() >= torch.finfo(FP32).tiny) & exact.isfinite()
    error = (swiglu(gate.to(device), up.to(device)).cpu() - exact).abs() / ulp(exact, FP32)
    assert is_normal.sum() > 50_000
    assert error[is_normal].max() <= 4


@pytest.mark.gpu
def test_every_float32_gate(device):
    """3.2 u on SiLU, and half an ulp on the product, prove the 4 ulp for every up."""
    chunk = 2**26
    for start in range(-(2**31), 2**31, chunk):
        x = torch.arange(start, start + chunk, device=device).int().view(FP32)
        ones = torch.ones_like(x)
        result, slope = evaluate(partial(silu, backend="cuda"), [x], ones)
        assert_same_bits(evaluate(partial(silu, backend="triton"), [x], ones), (result, slope))
        x = x.double()
        exact, exact_slope = evaluate(oracle.silu, [x], ones.double())
        good = (result - exact).abs() <= 3.2 * U * exact.abs() + TINY / 2
        good &= (slope - exact_slope).abs() <= 5 * U * slope_scale(x) + TINY / 2
        assert (good | ~x.isfinite()).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_hard_gates_give_float64_rounded(dtype, backend, device):
    info = torch.finfo(dtype)
    least = info.tiny * info.eps
    sizes = [0.0, 100.0, info.max, least, 2 * least, 3 * least, 6 * least, info.tiny - least]
    gate = torch.tensor([*sizes, *(-size for size in sizes)], dtype=dtype)
    ones = torch.ones_like(gate)
    exact = evaluate(oracle.swiglu, [gate.double(), ones.double()], ones.double())
    actual = evaluate(swiglu, [gate.to(device), ones.to(device)], ones.to(device))
    if dtype == FP16:  # halving these is a tie in float32, which float64 can still break
        exact = [tensor.float() for tensor in exact]
    assert_same_bits(actual, [tensor.to(dtype) for tensor in exact])


def test_infinite_gates_give_the_limits_and_nan_stays(backend, device):
    x = torch.tensor([math.inf, -math.inf, math.nan], device=device)
    expected = torch.tensor([[math.inf, -0.0, math.nan], [1.0, -0.0, math.nan]])
    assert_same_bits(evaluate(silu, [x], torch.ones_like(x)), tuple(expected))


@pytest.mark.parametrize("formula", FORMULAS)
def test_nan_passes_through_the_clamps(formula, backend, device):
    gate, up = torch.tensor([[math.nan, 1.0], [1.0, math.nan]], device=device)
    run = partial(swiglu, **FORMULAS[formula])
    result, grad_gate, grad_up = evaluate(run, [gate, up], torch.ones_like(up))
    assert result.isnan().all()
    assert grad_gate.isnan().all()
    assert grad_up.isnan().tolist() == [True, False]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("rounding", ["once", "eager"])
def test_finite_inputs_give_no_nan(rounding, dtype, backend, device):
    info = torch.finfo(dtype)
    sizes = torch.tensor(
        [0.0, info.tiny * info.eps, 0.5, 2.4, 100.0, 3000.0, info.max], dtype=dtype
    )
    values = torch.cat([sizes, -sizes]).to(device)
    *inputs, upstream = (x.contiguous() for x in torch.meshgrid([values] * 3, indexing="ij"))
    edges = [{"alpha": 16.0, "up_offset": 8.0}, {"alpha": 1 / 16, "limit": 1e30}]
    for options in (*FORMULAS.values(), *edges):
        run = partial(swiglu, rounding=rounding, **options)
        assert not torch.stack(evaluate(run, inputs, upstream)).isnan().any(), options


def test_a_gradient_in_range_survives_an_overflowing_product(backend, device):
    gate, up = torch.tensor([[-60.0, -1000.0], [1e30, 1e30]], device=device)
    grad = evaluate(swiglu, [gate, up], up)[1]
    exact = evaluate(oracle.swiglu, [gate.double(), up.double()], up.double())[1]
    torch.testing.assert_close(grad.double(), exact, rtol=7 * U, atol=0)


def test_an_infinite_upstream_gradient_stays_visible(backend, device):
    """Loss scaling finds an overflow by it."""
    gate = torch.tensor([-1000.0, -3.0, 0.0, 50.0], dtype=FP16, device=device)
    _, *grads = evaluate(swiglu, [gate, torch.ones_like(gate)], torch.full_like(gate, math.inf))
    assert not torch.stack(grads).isfinite().any()


def test_a_value_at_the_limit_keeps_its_gradient(backend, device):
    gate, up = torch.tensor([[7.0, 7.5, 1.0, 1.0], [1.0, 1.0, -7.0, -7.5]], device=device)
    _, *grads = evaluate(partial(swiglu, limit=7.0), [gate, up], torch.ones_like(up))
    assert (torch.stack(grads) == 0).int().tolist() == [[0, 1, 0, 0], [0, 0, 0, 1]]
