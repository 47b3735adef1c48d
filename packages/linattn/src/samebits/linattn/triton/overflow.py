"""Keeps a token that overflows from reaching the tokens before it.

A product with a lower triangle multiplies later rows by zero, and 0 x inf is NaN. So the other
operand is made finite, and the results of the token that overflowed are made non-finite instead.
"""

import triton
import triton.language as tl

from samebits.core.numerics.triton import nan
from samebits.linattn.triton.tiles import CHUNK

_FLOAT16_MAX = tl.constexpr(65504.0)
_BFLOAT16_MAX = tl.constexpr(2.0**128 - 2.0**120)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def fits_float16(x: tl.tensor) -> tl.tensor:
    """Whether float32 values round to finite ones."""
    return tl.abs(x) < 65520.0


@triton.jit
def saturate(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 values to `dtype`. inf and NaN get the largest finite magnitude."""
    if dtype == tl.float16:  # two values an instruction
        limit = tl.full((), _FLOAT16_MAX, tl.float16)
        result = tl.minimum(tl.maximum(x.to(dtype), -limit), limit)
    else:
        result = tl.minimum(tl.maximum(x, -_BFLOAT16_MAX), _BFLOAT16_MAX).to(dtype)
    return result


@triton.jit
def causal_dot(twice_lower: tl.tensor, half_x: tl.tensor) -> tl.tensor:
    """`lower x`, for a unit diagonal. A saturated entry of x is doubled, so its result overflows.

    That takes a third of the instructions of selecting NaN for it.
    """
    return tl.dot(twice_lower, saturate(half_x, twice_lower.dtype))


@triton.jit
def drop_overflow(v_new: tl.tensor, output: tl.tensor) -> tl.tuple:
    """For `[channels, CHUNK]` tiles. From each channel's first v_new that isn't finite, sets v_new
    to 0 and the output to NaN."""
    token = tl.arange(0, CHUNK)[None, :]
    wide = v_new.to(tl.float32)
    before = token < tl.min(tl.where(is_finite(wide), CHUNK, token), 1, keep_dims=True)
    return tl.where(before, wide, 0.0).to(v_new.dtype), tl.where(before, output, nan())
