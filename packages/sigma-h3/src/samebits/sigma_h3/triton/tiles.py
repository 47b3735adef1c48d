"""A program works on one tile of one sample, held as `[TILE / QUAD, QUAD]`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.core.triton import (
    RowsArgument,
    aligned_start,
    row_and_tile,
    row_offsets,
    row_start,
    rows_argument,
)
from samebits.sigma_h3 import contract
from samebits.sigma_h3.batch import Batch

TILE = tl.constexpr(contract.TILE)
QUAD = tl.constexpr(contract.QUAD)


class Tile(NamedTuple):
    sample: Any
    in_sample: Any  # the number of its first value
    in_batch: Any
    width: Any  # of the inputs' rows
    inside: Any  # a mask


def batch_arguments(batch: Batch, *names: str) -> dict[str, Any]:
    """What every tiled kernel is launched with. `names` are its inputs'."""
    present = [rows for rows in batch.inputs if rows is not None]
    # The outputs are new, and their samples fill whole vectors of any dtype if 8 divides the size.
    aligned = batch.size % 8 == 0 and all(rows.aligned for rows in present)
    inputs = zip(names, batch.inputs, strict=True)
    return {name: rows and rows_argument(rows) for name, rows in inputs} | {
        "size": batch.size,
        "width": present[0].width,
        "DENSE": batch.dense,
        "ALIGNED": aligned,
        # Finding each value's row on its own takes too many registers for 16 values a thread.
        "num_warps": 4 if batch.dense or aligned else 16,
    }


@triton.jit
def _quads() -> tl.tensor:
    return tl.arange(0, TILE // QUAD)[:, None] * QUAD


@triton.jit
def _positions() -> tl.tensor:
    return _quads() + tl.arange(0, QUAD)[None, :]


@triton.jit
def this_tile(size: tl.tensor, width: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    sample, tile = row_and_tile(tl.cdiv(size, TILE).to(tl.int32))
    in_sample = tile.to(tl.int64) * TILE
    count = tl.minimum(size - in_sample, TILE).to(tl.int32)
    if ALIGNED:
        count = count // QUAD * QUAD  # so that the mask doesn't split a quad
    return Tile(sample, in_sample, sample * size + in_sample, width, _positions() < count)


@triton.jit
def _in_view(rows: RowsArgument, value: tl.tensor, width: tl.tensor) -> tl.tensor:
    row = value // width
    return row_offsets(rows, row) + (value - row * width)


@triton.jit
def load(rows: RowsArgument, tile: Tile, DENSE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """As float32, with zeros past the tile's end."""
    if DENSE:
        start = row_start(rows, tile.sample, False)  # a hint here is lost in the next addition
        addresses = aligned_start(start, tile.in_sample, ALIGNED) + _positions()
    elif ALIGNED:  # no quad crosses rows
        quads = _in_view(rows, tile.in_batch + _quads(), tile.width) // QUAD * QUAD
        start = aligned_start(rows.data, tl.zeros_like(tile.sample), ALIGNED)
        addresses = start + (quads + tl.arange(0, QUAD)[None, :])
    else:
        addresses = rows.data + _in_view(rows, tile.in_batch + _positions(), tile.width)
    return tl.load(addresses, mask=tile.inside, other=0.0).to(tl.float32)


@triton.jit
def store(out: tl.tensor, tile: Tile, values: tl.tensor, ALIGNED: tl.constexpr) -> None:
    """Writes to a contiguous output, if it is wanted."""
    if out is not None:
        start = aligned_start(out, tile.in_batch, ALIGNED)
        tl.store(start + _positions(), values.to(out.dtype.element_ty), mask=tile.inside)
