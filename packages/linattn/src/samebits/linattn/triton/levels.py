"""Sorts the pairs of a chunk's rows into levels, by the highest bit in which their numbers differ.

The rows of a pair at level i lie in the two halves of one block of `2 << i` rows. So one matrix
product can serve a whole level, with both rows decayed to the middle of their block.
"""

import triton
import triton.language as tl

from samebits.core.triton import aligned_start
from samebits.linattn import contract
from samebits.linattn.triton.tiles import CHUNK

LEVELS = tl.constexpr(contract.CHUNK.bit_length() - 1)
_VECTOR, _FINE_LEVELS = tl.constexpr(8), tl.constexpr(3)
# The row width of a matrix stored for `load_level`. Levels 0 to 2 share 16-byte vectors, so each
# row ends with a masked copy of that vector for each of them.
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
    """The matrix with zeros outside one level's pairs, by a masked load and with no select."""
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    rows = aligned_start(matrices, block * (CHUNK * STORED_WIDTH), True) + t * STORED_WIDTH
    coarse = tl.minimum(level // _FINE_LEVELS, 1)
    vector = coarse * (j // _VECTOR) + (1 - coarse) * (CHUNK // _VECTOR + level)
    wanted = (t // _VECTOR ^ j // _VECTOR) >> tl.maximum(level - _FINE_LEVELS, 0) == coarse
    return tl.load(rows + vector * _VECTOR + j % _VECTOR, mask=wanted, other=0.0)
