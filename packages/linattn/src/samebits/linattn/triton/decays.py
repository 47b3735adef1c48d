"""A chunk's decays. Each is the exponential of a sum of gates, so none can overflow, and the sums
are taken in integers or on tensor cores, so no layout changes them."""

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
def head_exponents(g: tl.tensor) -> tl.tuple:
    """For one gate a head, in base 2: through each row, after each row, and in all."""
    g = _floored(g)
    fixed = (g * _FIXED_POINT).to(tl.int64)
    through, total = tl.cumsum(fixed, 0), tl.sum(fixed, 0)
    lost_nan = g * 0.0
    return (
        through.to(tl.float32) * _FROM_FIXED_POINT + lost_nan,
        (total - through).to(tl.float32) * _FROM_FIXED_POINT,
        total.to(tl.float32) * _FROM_FIXED_POINT,
    )


@triton.jit
def head_pair_decays(through: tl.tensor) -> tl.tensor:
    """`[t, j]`: from row j to row t. Above the diagonal it is to be masked by a select."""
    return tl.exp2(through[:, None] - through[None, :])


@triton.jit
def channel_gates(g: tl.tensor) -> tl.tensor:
    """One gate a channel, as an operand of the functions below."""
    # NaN and +inf would reach earlier rows. The exponential of the largest finite value is inf.
    return tl.minimum(_floored(g) * _HALF_SCALE, _HALF_MAX).to(tl.float16)


def new_spans(g: Tensor) -> Tensor | None:
    """For one gate a channel: 0/1 matrices that pick the gates to add for each row.

    Kernels load them in a fraction of the instructions that it takes to compute them.
    """
    if g.ndim == 3:
        return None
    spans = g.new_empty((LEVELS.value + 2, CHUNK.value, CHUNK.value), dtype=torch.float16)
    _write_spans((len(spans),), spans=spans)
    return spans


@Kernel
def _write_spans(spans: tl.tensor) -> None:
    """Matrix i covers the gates between each row and its anchor. At a level, that is the last row
    of its block's first half. Then come the chunk's start and its end."""
    which, row = tl.program_id(0), tl.arange(0, CHUNK)
    t, j = row[:, None], row[None, :]
    anchor = tl.where(which == LEVELS, -1, CHUNK - 1)
    anchor = tl.where(which < LEVELS, (t | ((2 << which) - 1)) - (1 << which), anchor)
    store_block(spans, which, row, row, tl.where((j <= t) != (j <= anchor), 1.0, 0.0), CHUNK, CHUNK)


@triton.jit
def level_decays(spans: tl.tensor, gates: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The anchor lies between the rows of a level's pair, so their decay is the product of two."""
    row = tl.arange(0, CHUNK)
    return tl.exp2(
        tl.dot(load_block(spans, level, row, row, CHUNK, CHUNK), gates) * _FROM_HALF_SCALE
    )


@triton.jit
def channel_decays(spans: tl.tensor, gates: tl.tensor) -> tl.tuple:
    """Through each row, and after it."""
    return level_decays(spans, gates, LEVELS), level_decays(spans, gates, LEVELS + 1)
