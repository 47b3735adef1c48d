"""The contract's arithmetic, element by element. `reference` has the same steps.

VARIANT enables alpha, up_offset and limit. ROUNDING is the dtype that intermediates are rounded to.
"""

import triton
import triton.language as tl

from samebits.core.numerics.triton import (
    INF,
    LOWEST_SIGMOID_ARGUMENT,
    max_nan,
    min_nan,
    rounded,
    times_sigmoid,
)
from samebits.swiglu import contract

_LOWEST_GATE = tl.constexpr(contract.LOWEST_GATE)


@triton.jit
def gate_factor(
    gate: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    limit_after_silu: tl.tensor,
    VARIANT: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> tl.tuple:
    """(the gate's factor in the result, its derivative, whether a clamp stops its gradient)."""
    if VARIANT:
        limit = rounded(limit, ROUNDING)
        gate_limit = tl.where(limit_after_silu != 0, INF, limit)
        silu_limit = tl.where(limit_after_silu != 0, limit, INF)
        x = _clamped(gate, _LOWEST_GATE, gate_limit)
        z = max_nan(rounded(x * alpha, ROUNDING), LOWEST_SIGMOID_ARGUMENT)
        if ROUNDING.is_fp32():
            value, slope = times_sigmoid(x, z)
        else:
            # Models with an alpha compute x * sigmoid(alpha * x) in two operations, each rounded.
            rounds_sigmoid = alpha != 1.0
            value, slope = times_sigmoid(tl.where(rounds_sigmoid, 1.0, x), z)
            value = rounded(value, ROUNDING)
            value = tl.where(rounds_sigmoid, rounded(x * value, ROUNDING), value)
        clamped = (gate > gate_limit) | (value > silu_limit)
        value = min_nan(value, silu_limit)
    else:
        z = max_nan(gate, LOWEST_SIGMOID_ARGUMENT)
        value, slope = times_sigmoid(z, z)
        value, clamped = rounded(value, ROUNDING), tl.zeros(gate.shape, tl.int1)
    return value, slope, clamped


@triton.jit
def up_factor(
    up: tl.tensor,
    up_offset: tl.tensor,
    limit: tl.tensor,
    VARIANT: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> tl.tuple:
    """(up's factor, whether it was clamped). An absent offset comes as -0: x + -0 is always x."""
    clamped = tl.zeros(up.shape, tl.int1)
    if VARIANT:
        limit = rounded(limit, ROUNDING)
        clamped = tl.abs(up) > limit
        up = rounded(_clamped(up, -limit, limit) + up_offset, ROUNDING)
    return up, clamped


@triton.jit
def gate_gradient(
    slope: tl.tensor, up: tl.tensor, grad_output: tl.tensor, ROUNDING: tl.constexpr
) -> tl.tensor:
    # If grad_output * up overflows, multiplying by the slope first can still give a finite result.
    product = rounded(grad_output * up, ROUNDING)
    return tl.where(tl.abs(product) == INF, grad_output * slope * up, product * slope)


@triton.jit
def _clamped(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return min_nan(max_nan(x, low), high)
