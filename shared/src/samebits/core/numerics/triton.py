"""The portable arithmetic in Triton. Each function has the bits of its twin in `reference`."""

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
# Before 3.6, Triton takes `div_rn` and `sqrt_rn` from libdevice, which flushes subnormals.
_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
_TRITON_FLUSHES = tl.constexpr(_VERSION < (3, 6) and not interpreting())


@triton.jit
def nan() -> tl.tensor:
    """Not a constant: Triton checks that globals still equal themselves."""
    return tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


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

    A sum of two has one value whatever the layout; a longer `tl.sum` doesn't.
    """
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), axis=1)
    return tl.reshape(x, (x.shape[0],))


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
    x = tl.maximum(x, -152.0, propagate_nan=tl.PropagateNan.ALL)
    x = tl.minimum(x, 129.0, propagate_nan=tl.PropagateNan.ALL)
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
