"""Sorts the pairs of a chunk's rows into levels, by the highest bit in which the two differ.

A pair at level i lies in the two halves of one block of `2 << i` rows.
"""

import triton
import triton.language as tl

from samebits.core.triton import aligned_start
from samebits.linattn import contract
from samebits.linattn.triton.tiles import CHUNK

LEVELS = tl.constexpr(contract.CHUNK.bit_length() - 1)
_VECTOR, _FINE_LEVELS = tl.constexpr(8), tl.constexpr(3)
# A matrix by levels. The fine levels share vectors, so each row ends with a masked one for each.
STORED_WIDTH = tl.constexpr(contract.CHUNK + _FINE_LEVELS.value * _VECTOR.value)


@triton.jit
def level_pairs(level: tl.tensor) -> tl.tensor:
    half = tl.arange(0, CHUNK) >> level
    return (half ^ 1)[:, None] == half[None, :]


@triton.jit
def store_levels(matrices: tl.tensor, block: tl.tensor, matrix: tl.tensor) -> None:
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    rows = aligned_start(matrices, block * (CHUNK * STORED_WIDTH), True) + t * STORED_WIDTH
    tl.store(rows + j, matrix)
    for level in range(_FINE_LEVELS):
        fine = rows + (CHUNK + level * _VECTOR) + j % _VECTOR
        tl.store(fine, tl.where(level_pairs(level), matrix, 0.0), t // _VECTOR == j // _VECTOR)


@triton.jit
def load_level(matrices: tl.tensor, block: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The matrix with zeros but for one level's pairs, in whole vectors and with no select."""
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    rows = aligned_start(matrices, block * (CHUNK * STORED_WIDTH), True) + t * STORED_WIDTH
    coarse = tl.minimum(level // _FINE_LEVELS, 1)
    vector = coarse * (j // _VECTOR) + (1 - coarse) * (CHUNK // _VECTOR + level)
    wanted = (t // _VECTOR ^ j // _VECTOR) >> tl.maximum(level - _FINE_LEVELS, 0) == coarse
    return tl.load(rows + vector * _VECTOR + j % _VECTOR, mask=wanted, other=0.0)
