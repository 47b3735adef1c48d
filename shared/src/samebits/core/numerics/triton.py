"""The portable arithmetic in Triton. A function of the same name in `reference` has its bits."""

import triton
import triton.language as tl

from samebits.core import numerics
from samebits.core.availability import interpreting

LN2 = tl.constexpr(numerics.LN2)
LOG2E = tl.constexpr(numerics.LOG2E)
ROUNDER = tl.constexpr(numerics.ROUNDER)
ROUNDER_BITS = tl.constexpr(numerics.ROUNDER_BITS)
INF = tl.constexpr(float("inf"))
_SQRT_HALF_BITS = tl.constexpr(numerics.SQRT_HALF_BITS)
_LOG_TERMS = tl.constexpr(numerics.LOG_TERMS)
_C1, _C2, _C3, _C4, _C5 = map(tl.constexpr, numerics.EXP2_COEFFICIENTS)
LOWEST_SIGMOID_ARGUMENT = tl.constexpr(numerics.LOWEST_SIGMOID_ARGUMENT)
_SATURATION = tl.constexpr(numerics.SIGMOID_SATURATION)
_UNLIFT, _LIFTED_ROUNDER = tl.constexpr(numerics.UNLIFT), tl.constexpr(numerics.LIFTED_ROUNDER)
_LN2_HIGH, _LN2_LOW = tl.constexpr(numerics.LN2_HIGH), tl.constexpr(numerics.LN2_LOW)
_RECIPROCAL_SEED = tl.constexpr(numerics.RECIPROCAL_SEED)
_E2, _E3, _E4, _E5, _E6 = map(tl.constexpr, numerics.EXP_COEFFICIENTS)
# Before 3.6, Triton takes `div_rn` and `sqrt_rn` from libdevice, which flushes subnormals.
_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
_TRITON_FLUSHES = tl.constexpr(_VERSION < (3, 6) and not interpreting())


@triton.jit
def nan() -> tl.tensor:
    """Not a constant: Triton checks that globals still equal themselves."""
    return tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def negated(x: tl.tensor) -> tl.tensor:
    """Triton's `-x` is `0 - x`, which loses -0 and costs an instruction."""
    return x * -1.0


@triton.jit
def max_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Keeps a NaN, which `tl.maximum` drops."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def min_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to DTYPE and widens to float32 again, as storing and reloading would."""
    return x.to(DTYPE).to(tl.float32)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if _TRITON_FLUSHES:
        result = tl.inline_asm_elementwise(
            "div.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, is_pure=True, pack=1
        )
    else:
        result = tl.div_rn(a, b)
    return result


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    if _TRITON_FLUSHES:
        result = tl.inline_asm_elementwise(
            "sqrt.rn.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        result = tl.sqrt_rn(x)
    return result


@triton.jit
def tree_sum(x: tl.tensor) -> tl.tensor:
    """Sums `[rows, 2^n]` along each row, adding upper halves to lower ones.

    It reduces two values at a time, because the order of a longer `tl.sum` depends on the layout.
    """
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), axis=1)
    return tl.reshape(x, (x.shape[0],))


@triton.jit
def pairwise_sum(x: tl.tensor) -> tl.tensor:
    """Sums `[2^n, k]` down each column into `[1, k]`, adding neighbours."""
    for _ in tl.static_range(16):
        if x.shape[0] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0] // 2, 2, x.shape[1])), axis=1)
    return x


@triton.jit
def add_in_order(total: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """Adds the terms of each row of `[rows, 2^n]` to `[rows]`, one at a time from the left."""
    if terms.shape[1] == 1:
        total += tl.reshape(terms, total.shape)
    else:
        halves = tl.reshape(terms, (terms.shape[0], 2, terms.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        total = add_in_order(add_in_order(total, left), right)
    return total


@triton.jit
def exp2_fraction(f: tl.tensor) -> tl.tensor:
    p = tl.fma(f, _C5, _C4)
    p = tl.fma(p, f, _C3)
    p = tl.fma(p, f, _C2)
    p = tl.fma(p, f, _C1)
    return tl.fma(p, f, 1.0)


@triton.jit
def exp2_bounded(x: tl.tensor) -> tl.tensor:
    shifted = x + ROUNDER
    p = exp2_fraction(x - (shifted - ROUNDER))
    bits = p.to(tl.int32, bitcast=True) + (shifted.to(tl.int32, bitcast=True) << 23)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    x = min_nan(max_nan(x, -152.0), 129.0)
    shifted = x + ROUNDER
    n = shifted.to(tl.int32, bitcast=True) - ROUNDER_BITS
    half = n >> 1
    return exp2_fraction(x - (shifted - ROUNDER)) * power_of_two(half) * power_of_two(n - half)


@triton.jit
def power_of_two(n: tl.tensor) -> tl.tensor:
    return ((n + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float64)
    bits = x.to(tl.int64, bitcast=True)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    m = (bits - (exponent << 52)).to(tl.float64, bitcast=True)
    s = (m - 1.0) / (m + 1.0)
    square = s * s
    series = tl.zeros_like(s)
    for term in tl.static_range(_LOG_TERMS - 1, -1, -1):
        series = series * square + 2.0 / (2 * term + 1)
    result = exponent.to(tl.float64) * LN2 + s * series
    special = tl.where(x == 0, -INF, tl.where(x > 0, x, nan().to(tl.float64)))
    return tl.where((x > 0) & (x < INF), result, special)


@triton.jit
def times_sigmoid(x: tl.tensor, z: tl.tensor) -> tl.tuple:
    """x * sigmoid(z), and the derivative of z * sigmoid(z). Clamp z to the lowest argument.

    sigmoid(z) = 2^k / (2^k + p), where e^-z = p / 2^k. Newton steps replace the division. 2^k is
    scaled by 2^64 so that no intermediate is subnormal, and _UNLIFT undoes that at the end.
    """
    shifted = tl.fma(z, LOG2E, _LIFTED_ROUNDER)
    k = shifted - _LIFTED_ROUNDER
    r = tl.fma(k, _LN2_LOW, tl.fma(k, _LN2_HIGH, negated(z)))
    p = tl.fma(r, _E6, _E5)
    p = tl.fma(p, r, _E4)
    p = tl.fma(p, r, _E3)
    p = tl.fma(p, r, _E2)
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
