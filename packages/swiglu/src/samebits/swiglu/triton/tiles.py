"""The mapping from programs to elements, and their loads and stores. It affects only speed."""

from typing import Any, NamedTuple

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
_MIN_COLUMNS = 64


class Tile(NamedTuple):
    rows: Any  # `[ROWS, 1]`
    row_mask: Any
    first_column: Any
    width: Any  # its columns that lie inside the row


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
        while columns > _MIN_COLUMNS and 8 * (-width % columns) > width:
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
def program_tile(
    count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    tiles = tl.cdiv(width, COLUMNS).to(tl.uint32)
    program = tl.program_id(0).to(tl.uint32)
    row_block = program // tiles
    row = row_block.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program - row_block * tiles).to(tl.int64) * COLUMNS
    return Tile(row, row < count, column, tl.minimum(width - column, COLUMNS).to(tl.int32))


@triton.jit
def tile_columns(data: tl.tensor, COLUMNS: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """`arange(COLUMNS)`, laid out so that a thread's results come from its own input vector."""
    columns = tl.arange(0, COLUMNS)
    if INTERLEAVED:  # otherwise Triton converts the layout through shared memory
        columns = tl.max_contiguous(columns, 64 // data.dtype.element_ty.primitive_bitwidth)
    return columns


@triton.jit
def load(
    view: RowsArgument,
    column_offset: tl.tensor,
    tile: Tile,
    columns: tl.tensor,
    COLUMNS_PER_RESULT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The tile in float32. COLUMNS_PER_RESULT is 2 for interleaved gates and ups, else 1."""
    starts = row_offsets(view, tile.rows) + column_offset
    addresses, mask = _addresses(view.data, starts, tile, columns, COLUMNS_PER_RESULT, ALIGNED)
    return tl.load(addresses, mask=mask).to(tl.float32)


@triton.jit
def store(
    data: tl.tensor,
    starts: tl.tensor,
    tile: Tile,
    columns: tl.tensor,
    values: tl.tensor,
    COLUMNS_PER_RESULT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`starts` holds the offsets of the tile's rows."""
    addresses, mask = _addresses(data, starts, tile, columns, COLUMNS_PER_RESULT, ALIGNED)
    tl.store(addresses, values, mask=mask)


@triton.jit
def _addresses(
    data: tl.tensor,
    starts: tl.tensor,
    tile: Tile,
    columns: tl.tensor,
    COLUMNS_PER_RESULT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    first, width = tile.first_column * COLUMNS_PER_RESULT, tile.width * COLUMNS_PER_RESULT
    addresses = aligned_start(data, first, ALIGNED) + whole_vectors(starts, data, ALIGNED)
    mask = tile.row_mask & (columns[None, :] < whole_vectors(width, data, ALIGNED))
    return addresses + columns[None, :], mask
