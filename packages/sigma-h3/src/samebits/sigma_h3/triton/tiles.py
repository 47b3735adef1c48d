"""Loads and stores of a tile: TILE consecutive values of a sample, as `[TILE / VECTOR, VECTOR]`.

DENSE says that each sample is contiguous, and ALIGNED that rows are whole, aligned vectors.
"""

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
VECTOR = tl.constexpr(contract.QUAD)


class Tile(NamedTuple):
    sample: Any
    sample_offset: Any  # of its first value
    batch_offset: Any
    width: Any  # of the inputs' rows
    mask: Any


def batch_arguments(batch: Batch, *names: str) -> dict[str, Any]:
    """The launch arguments that all tiled kernels share. `names` names the kernel's inputs."""
    present = [rows for rows in batch.inputs if rows is not None]
    # The outputs are new, and their samples fill whole vectors of any dtype if 8 divides the size.
    aligned = batch.size % 8 == 0 and all(rows.aligned for rows in present)
    inputs = zip(names, batch.inputs, strict=True)
    return {name: rows and rows_argument(rows) for name, rows in inputs} | {
        "size": batch.size,
        "width": present[0].width,
        "DENSE": batch.dense,
        "ALIGNED": aligned,
        # An unaligned view needs an address for each value, too many registers for 4 warps.
        "num_warps": 4 if batch.dense or aligned else 16,
    }


@triton.jit
def _vector_starts() -> tl.tensor:
    return tl.arange(0, TILE // VECTOR)[:, None] * VECTOR


@triton.jit
def _positions() -> tl.tensor:
    return _vector_starts() + tl.arange(0, VECTOR)[None, :]


@triton.jit
def program_tile(size: tl.tensor, width: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    sample, tile = row_and_tile(tl.cdiv(size, TILE).to(tl.int32))
    sample_offset = tile.to(tl.int64) * TILE
    count = tl.minimum(size - sample_offset, TILE).to(tl.int32)
    if ALIGNED:
        count = count // VECTOR * VECTOR  # so that the mask doesn't split a vector
    return Tile(sample, sample_offset, sample * size + sample_offset, width, _positions() < count)


@triton.jit
def _offset_in_view(rows: RowsArgument, value: tl.tensor, width: tl.tensor) -> tl.tensor:
    row = value // width
    return row_offsets(rows, row) + (value - row * width)


@triton.jit
def load(rows: RowsArgument, tile: Tile, DENSE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """As float32, with zeros past the tile's end."""
    if DENSE:
        start = row_start(rows, tile.sample, False)  # an alignment hint here would be lost below
        addresses = aligned_start(start, tile.sample_offset, ALIGNED) + _positions()
    elif ALIGNED:  # no vector crosses rows
        starts = _offset_in_view(rows, tile.batch_offset + _vector_starts(), tile.width)
        starts = starts // VECTOR * VECTOR
        start = aligned_start(rows.data, tl.zeros_like(tile.sample), ALIGNED)
        addresses = start + (starts + tl.arange(0, VECTOR)[None, :])
    else:
        addresses = rows.data + _offset_in_view(rows, tile.batch_offset + _positions(), tile.width)
    return tl.load(addresses, mask=tile.mask, other=0.0).to(tl.float32)


@triton.jit
def store(out: tl.tensor, tile: Tile, values: tl.tensor, ALIGNED: tl.constexpr) -> None:
    """Stores to a contiguous output, unless that is None."""
    if out is not None:
        start = aligned_start(out, tile.batch_offset, ALIGNED)
        tl.store(start + _positions(), values.to(out.dtype.element_ty), mask=tile.mask)
