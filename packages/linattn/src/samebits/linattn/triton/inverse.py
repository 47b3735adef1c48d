"""The inverse of a chunk's unit lower triangular matrix, on tensor cores."""

import triton
import triton.language as tl

from samebits.core.numerics.triton import nan
from samebits.linattn.triton.levels import LEVELS, level_pairs
from samebits.linattn.triton.overflow import fits_float16, saturate
from samebits.linattn.triton.tiles import CHUNK


@triton.jit
def invert(lower: tl.tensor, rows: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The inverse of I + lower, in float32 and ready to be rounded to `dtype`.

    Each level merges pairs of diagonal blocks: the corner of [[X, 0], [L, Y]]^-1 is -Y^-1 L X^-1.
    Every value is an entry of the result, or nearly, so nothing grows on repeated keys. float16
    has the precision of TF32 at twice its speed. A row that overflows it gets a NaN, and no earlier
    row changes. Rows from `rows` on must be zero.
    """
    row = tl.arange(0, CHUNK)
    inverse = tl.where(level_pairs(0), -lower, 0.0)
    inverse = tl.where(row[:, None] == row[None, :], 1.0, inverse)
    inverse = tl.where(fits_float16(lower), inverse, nan())
    negated = saturate(-lower, tl.float16)
    levels = (
        LEVELS - (rows <= 32).to(tl.int32) - (rows <= 16).to(tl.int32)
    )  # the others would merge zeros
    for level in range(1, levels):
        blocks = saturate(inverse, tl.float16)
        corner = tl.where(level_pairs(level), tl.dot(blocks, negated), 0.0)
        inverse = tl.dot(corner.to(tl.float16), blocks, inverse)
    if dtype == tl.float16:
        inverse = _newton_step(inverse, lower, negated)
    else:
        inverse = _feed_back_rounding(inverse, dtype)
    return inverse


@triton.jit
def _newton_step(inverse: tl.tensor, lower: tl.tensor, negated: tl.tensor) -> tl.tensor:
    """Removes the merges' rounding errors, which would show in a float16 result."""
    row = tl.arange(0, CHUNK)
    rounded = saturate(inverse, tl.float16)
    low_part = (-lower - negated.to(tl.float32)).to(tl.float16)
    residual = tl.where(row[:, None] == row[None, :], 1.0, 0.0) - rounded.to(tl.float32)
    residual = tl.dot(low_part, rounded, tl.dot(negated, rounded, residual))
    start = tl.where(fits_float16(inverse) & fits_float16(residual), rounded.to(tl.float32), nan())
    return tl.dot(rounded, saturate(residual, tl.float16), start)


@triton.jit
def _feed_back_rounding(inverse: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Lets later rows make up for each entry's rounding to `dtype`.

    On repeated keys those errors have one sign, and would add up in the state. Forward substitution
    that goes on from each rounded entry solves (I + lower) X = I + errors, and so does this.
    """
    rounded, fits = inverse.to(dtype), fits_float16(inverse)
    errors = tl.where(fits, rounded.to(tl.float32) - inverse, 0.0).to(dtype)
    # Only the last level's corner has never been a float16 operand.
    return tl.dot(rounded, errors, tl.where(fits | level_pairs(LEVELS - 1), inverse, nan()))
