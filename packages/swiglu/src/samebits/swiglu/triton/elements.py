"""The contract's arithmetic, element by element. `reference` has the same steps.

VARIANT enables alpha, up_offset and limit. ROUNDING is the dtype that intermediates are rounded to.
"""

import triton
import triton.language as tl

from samebits.core.numerics.triton import INF, LOG2E, max_nan, min_nan, negated, rounded
from samebits.swiglu import contract

_LOWEST_ARGUMENT = tl.constexpr(contract.LOWEST_ARGUMENT)
_SATURATION = tl.constexpr(contract.SATURATION)
_LOWEST_GATE = tl.constexpr(contract.LOWEST_GATE)
_UNLIFT = tl.constexpr(contract.UNLIFT)
_LIFTED_ROUNDER = tl.constexpr(contract.LIFTED_ROUNDER)
_LN2_HIGH, _LN2_LOW = tl.constexpr(contract.LN2_HIGH), tl.constexpr(contract.LN2_LOW)
_RECIPROCAL_SEED = tl.constexpr(contract.RECIPROCAL_SEED)
_C2, _C3, _C4, _C5, _C6 = map(tl.constexpr, contract.EXP_COEFFICIENTS)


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
        z = max_nan(rounded(x * alpha, ROUNDING), _LOWEST_ARGUMENT)
        if ROUNDING.is_fp32():
            value, slope = _times_sigmoid(x, z)
        else:
            # Models with an alpha compute x * sigmoid(alpha * x) in two operations, each rounded.
            rounds_sigmoid = alpha != 1.0
            value, slope = _times_sigmoid(tl.where(rounds_sigmoid, 1.0, x), z)
            value = rounded(value, ROUNDING)
            value = tl.where(rounds_sigmoid, rounded(x * value, ROUNDING), value)
        clamped = (gate > gate_limit) | (value > silu_limit)
        value = min_nan(value, silu_limit)
    else:
        z = max_nan(gate, _LOWEST_ARGUMENT)
        value, slope = _times_sigmoid(z, z)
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
def _times_sigmoid(x: tl.tensor, z: tl.tensor) -> tl.tuple:
    """x * sigmoid(z), and the derivative of z * sigmoid(z).

    sigmoid(z) = 2^k / (2^k + p), where e^-z = p / 2^k. Newton steps replace the division. 2^k is
    scaled by 2^64 so that no intermediate is subnormal, and _UNLIFT undoes that at the end.
    """
    shifted = tl.fma(z, LOG2E, _LIFTED_ROUNDER)
    k = shifted - _LIFTED_ROUNDER
    r = tl.fma(k, _LN2_LOW, tl.fma(k, _LN2_HIGH, negated(z)))
    p = tl.fma(r, _C6, _C5)
    p = tl.fma(p, r, _C4)
    p = tl.fma(p, r, _C3)
    p = tl.fma(p, r, _C2)
    p = tl.fma(p, r, 1.0)
    p = tl.fma(p, r, 1.0)
    scaled_power = (shifted.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)
    denominator = tl.fma(scaled_power, _UNLIFT, p)
    seed = -denominator.to(tl.int32, bitcast=True) + _RECIPROCAL_SEED
    seed = seed.to(tl.float32, bitcast=True)
    error = tl.fma(negated(denominator), seed, 1.0)
    reciprocal = tl.fma(seed, tl.fma(error, error, error), seed)  # good to 13 bits

    numerator = x * scaled_power
    estimate = numerator * reciprocal
    quotient = tl.fma(
        negated(tl.fma(denominator, estimate, negated(numerator))), reciprocal, estimate
    )

    refined = tl.fma(reciprocal, tl.fma(negated(denominator), reciprocal, 1.0), reciprocal)
    slope = scaled_power * refined * tl.fma(z, p * refined, 1.0) * _UNLIFT
    return tl.where(z > _SATURATION, x, quotient * _UNLIFT), tl.where(z > _SATURATION, 1.0, slope)


@triton.jit
def _clamped(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return min_nan(max_nan(x, low), high)
