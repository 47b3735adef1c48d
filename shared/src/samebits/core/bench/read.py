"""A kernel that only reads. torch's reductions are a few percent slower than the memory."""

import torch
import triton
import triton.language as tl

_TILE = 8192


def bare_read(values: torch.Tensor) -> None:
    tiles = triton.cdiv(len(values), _TILE)
    _read[(tiles,)](values, len(values), values.new_empty(tiles), _TILE, num_warps=8)


@triton.jit
def _read(values: tl.tensor, count: tl.int64, sums: tl.tensor, TILE: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(values + at, mask=at < count, other=0.0)))
