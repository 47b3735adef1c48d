"""The decays within a chunk.

Each is the exponential of a sum of gates, never a quotient, so none can overflow. The sums are
taken in integers or on tensor cores, so no register layout changes their bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core import numerics
from samebits.core.triton import Kernel
from samebits.linattn import contract
from samebits.linattn.triton.levels import LEVELS
from samebits.linattn.triton.tiles import CHUNK, load_block, store_block

GATE_FLOOR = tl.constexpr(contract.GATE_FLOOR)
_FIXED_POINT = tl.constexpr(2.0**40)
_FROM_FIXED_POINT = tl.constexpr(numerics.LOG2E / 2.0**40)
_HALF_SCALE = tl.constexpr(256.0)  # the floor still fits float16, and small gates stay normal
_HALF_MAX = tl.constexpr(65504.0)
_FROM_HALF_SCALE = tl.constexpr(numerics.LOG2E / 256.0)


@triton.jit
def _floored(g: tl.tensor) -> tl.tensor:
    return tl.maximum(g.to(tl.float32), GATE_FLOOR, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def scalar_log_decays(g: tl.tensor) -> tl.tuple:
    """For a scalar gate, log2 of the decay from the chunk's start through each row, from each row
    to the chunk's end, and over the whole chunk."""
    g = _floored(g)
    fixed = (g * _FIXED_POINT).to(tl.int64)
    from_start, total = tl.cumsum(fixed, 0), tl.sum(fixed, 0)
    lost_nan = g * 0.0
    return (
        from_start.to(tl.float32) * _FROM_FIXED_POINT + lost_nan,
        (total - from_start).to(tl.float32) * _FROM_FIXED_POINT,
        total.to(tl.float32) * _FROM_FIXED_POINT,
    )


@triton.jit
def scalar_pair_decays(from_start: tl.tensor) -> tl.tensor:
    """`[t, j]` is the decay from row j to row t. Mask what is above the diagonal with a select."""
    return tl.exp2(from_start[:, None] - from_start[None, :])


@triton.jit
def channel_gates(g: tl.tensor) -> tl.tensor:
    """Channel gates as the float16 operand that the functions below take."""
    # NaN and +inf would reach earlier rows. The exponential of the largest finite value is inf.
    return tl.minimum(_floored(g) * _HALF_SCALE, _HALF_MAX).to(tl.float16)


def new_span_masks(g: Tensor) -> Tensor | None:
    """For channel gates: 0/1 matrices whose product with the gates gives each row's log decay.

    Loading them takes far fewer instructions than computing them.
    """
    if g.ndim == 3:
        return None
    span_masks = g.new_empty((LEVELS.value + 2, CHUNK.value, CHUNK.value), dtype=torch.float16)
    _write_span_masks((len(span_masks),), span_masks=span_masks)
    return span_masks


@Kernel
def _write_span_masks(span_masks: tl.tensor) -> None:
    """Grid: one program a matrix. Row t selects the gates between t and an anchor row.

    For each level, the anchor is the last row of the first half of t's block. The last two matrices
    have the chunk's start and its end as anchors.
    """
    which, row = tl.program_id(0), tl.arange(0, CHUNK)
    t, j = row[:, None], row[None, :]
    anchor = tl.where(which == LEVELS, -1, CHUNK - 1)
    anchor = tl.where(which < LEVELS, (t | ((2 << which) - 1)) - (1 << which), anchor)
    store_block(
        span_masks, which, row, row, tl.where((j <= t) != (j <= anchor), 1.0, 0.0), CHUNK, CHUNK
    )


@triton.jit
def level_decays(span_masks: tl.tensor, gates: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Each row's decay to or from its anchor. A pair's decay is the product of its two rows'."""
    row = tl.arange(0, CHUNK)
    return tl.exp2(
        tl.dot(load_block(span_masks, level, row, row, CHUNK, CHUNK), gates) * _FROM_HALF_SCALE
    )


@triton.jit
def channel_decays(span_masks: tl.tensor, gates: tl.tensor) -> tl.tuple:
    """The decays from the chunk's start through each row, and from each row to its end."""
    return level_decays(span_masks, gates, LEVELS), level_decays(span_masks, gates, LEVELS + 1)
