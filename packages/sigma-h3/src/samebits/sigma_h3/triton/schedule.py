"""Builds the sigma schedule, dropping each point that equals the one before it.

This is a stream compaction in two passes: count, then write. Both compute the points.
"""

import triton
import triton.language as tl

from samebits.core.numerics.triton import divide
from samebits.core.triton import Kernel
from samebits.sigma_h3 import contract
from samebits.sigma_h3.calls import Points, Table

_TILE = tl.constexpr(contract.SCHEDULE_TILE)
_MAX_TILES = tl.constexpr(contract.MAX_POINTS // contract.SCHEDULE_TILE)
_WARPS = 16


def build_schedule(call: Points, out: Table) -> None:
    last = call.num_points - 1
    points = {"count": call.num_points, "step": -1 / last, "a": call.shift, "b": call.shift - 1}
    tiles, counts = last // contract.SCHEDULE_TILE + 1, None
    if out.length is not None:
        counts = out.length.new_empty(tiles)
        if tiles > 1:
            _count_distinct((tiles - 1,), **points, tile_counts=counts, num_warps=_WARPS)
    _write_points(
        (tiles,),
        **points,
        tile_counts=counts,
        sigmas=out.sigmas,
        timesteps=out.timesteps,
        length=out.length,
        num_warps=_WARPS,
    )


@triton.jit
def _sigma_at(
    i: tl.tensor, count: tl.tensor, step: tl.tensor, a: tl.tensor, b: tl.tensor
) -> tl.tensor:
    from_start = tl.fma(i.to(tl.float32), step, 1.0)
    base = tl.where(i < count // 2, from_start, 0.0 - step * (count - 1 - i).to(tl.float32))
    return divide(a * base, 1.0 + b * base)


@Kernel
def _count_distinct(
    count: tl.int32, step: tl.float32, a: tl.float32, b: tl.float32, tile_counts: tl.tensor
) -> None:
    """Grid: one program for each tile but the last. It counts the tile's distinct points."""
    i = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    distinct = (i == 0) | (_sigma_at(i, count, step, a, b) != _sigma_at(i - 1, count, step, a, b))
    tl.store(tile_counts + tl.program_id(0), tl.sum(distinct.to(tl.int32)))


@Kernel
def _write_points(
    count: tl.int32,
    step: tl.float32,
    a: tl.float32,
    b: tl.float32,
    tile_counts: tl.tensor,
    sigmas: tl.tensor,
    timesteps: tl.tensor,
    length: tl.tensor,
) -> None:
    """Grid: one program a tile. It writes its distinct points after those of earlier tiles."""
    i = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    sigma, distinct, slot = _sigma_at(i, count, step, a, b), i < count, i
    if length is not None:
        distinct &= (i == 0) | (sigma != _sigma_at(i - 1, count, step, a, b))
        tile = tl.arange(0, _MAX_TILES)
        earlier = tl.sum(tl.load(tile_counts + tile, mask=tile < tl.program_id(0), other=0))
        slot = earlier + tl.cumsum(distinct.to(tl.int32), 0) - 1
        tl.store(length + tl.zeros_like(i), slot + 1, mask=i == count - 1)
    tl.store(sigmas + slot, sigma, mask=distinct)
    tl.store(timesteps + slot, 1.0 - sigma, mask=distinct & (i < count - 1))
