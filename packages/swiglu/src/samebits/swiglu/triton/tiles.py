"""How programs share out the elements. No bit depends on it."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from samebits.core.layout import VECTOR_BYTES, as_rows
from samebits.core.triton import (
    RowsArgument,
    aligned_start,
    row_offsets,
    rows_argument,
    whole_vectors,
)
from samebits.swiglu.calls import Activate, ActivateGrad

_TILE = 2048  # results a program
_WARPS = 4
_NARROWEST = 64


def plan(
    call: Activate | ActivateGrad, **inputs: Tensor | None
) -> tuple[tuple[int], dict[str, Any]]:
    """The grid, and the arguments that describe the tiles and each input's rows."""
    views = {name: as_rows(tensor) for name, tensor in inputs.items() if tensor is not None}
    gate, halves = views["gate"], call.packed and not call.interleaved
    count, width = gate.rows, gate.width // 2 if call.packed else gate.width
    aligned = width * call.gate.itemsize % VECTOR_BYTES == 0
    aligned = aligned and all(view.aligned for view in views.values())

    columns = _TILE
    if not halves and all(view.tensor.is_contiguous() for view in views.values()):
        count, width = 1, count * width
    else:  # the widest tile that wastes at most an eighth of a row
        while columns > _NARROWEST and 8 * (-width % columns) > width:
            columns //= 2
    rows = _TILE // columns

    arguments = {name: rows_argument(views[name]) if name in views else None for name in inputs}
    return (-(-count // rows) * -(-width // columns),), {
        **arguments,
        "count": count,
        "width": width,
        "HALVES": halves,
        "INTERLEAVED": call.interleaved,
        "ROWS": rows,
        "COLUMNS": columns,
        "ALIGNED": aligned,
        "num_warps": _WARPS,
    }


@triton.jit
def locate(
    count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's tile: its rows and which exist, its first column and how many exist."""
    tiles = tl.cdiv(width, COLUMNS).to(tl.uint32)
    program = tl.program_id(0).to(tl.uint32)
    band = program // tiles
    row = band.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program - band * tiles).to(tl.int64) * COLUMNS
    return row, row < count, column, tl.minimum(width - column, COLUMNS).to(tl.int32)


@triton.jit
def across(data: tl.tensor, COLUMNS: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """A tile's columns. A thread takes as many as a vector of `data` holds gates."""
    columns = tl.arange(0, COLUMNS)
    if INTERLEAVED:  # whole vectors would make threads trade values through shared memory
        columns = tl.max_contiguous(columns, 64 // data.dtype.element_ty.primitive_bitwidth)
    return columns


@triton.jit
def load(
    view: RowsArgument,
    shift: tl.tensor,
    tile: tl.tuple,
    columns: tl.tensor,
    SPREAD: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The tile in float32, from `shift` columns further on, with SPREAD columns to a result."""
    starts = row_offsets(view, tile[0]) + shift
    addresses, inside = _addresses(view.data, starts, tile, columns, SPREAD, ALIGNED)
    return tl.load(addresses, mask=inside).to(tl.float32)


@triton.jit
def store(
    data: tl.tensor,
    starts: tl.tensor,
    tile: tl.tuple,
    columns: tl.tensor,
    values: tl.tensor,
    SPREAD: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`starts` holds the offsets of the tile's rows."""
    addresses, inside = _addresses(data, starts, tile, columns, SPREAD, ALIGNED)
    tl.store(addresses, values, mask=inside)


@triton.jit
def _addresses(
    data: tl.tensor,
    starts: tl.tensor,
    tile: tl.tuple,
    columns: tl.tensor,
    SPREAD: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    _, row_exists, first, remaining = tile
    addresses = aligned_start(data, first * SPREAD, ALIGNED) + whole_vectors(starts, data, ALIGNED)
    inside = row_exists & (columns[None, :] < whole_vectors(remaining * SPREAD, data, ALIGNED))
    return addresses + columns[None, :], inside
