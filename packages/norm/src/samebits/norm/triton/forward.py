"""Forward: a program holds one or more whole rows in registers."""

import triton.language as tl

from samebits.core.numerics.triton import divide, rounded, sqrt
from samebits.core.triton import Kernel, RowsArgument
from samebits.norm.calls import Normalize, Normalized
from samebits.norm.triton.tiles import (
    activation,
    load_tile,
    load_vector,
    row_means,
    shared_arguments,
    spread,
    store_tile,
)

MIN_TILE = 2048


def normalize(call: Normalize, out: Normalized) -> None:
    if call.x.numel() == 0:
        return
    views = {"x": call.x, "residual": call.residual, "gate": call.gate}
    arguments = shared_arguments(call, views, weight=call.weight, bias=call.bias)
    tile = max(arguments["PADDED"], MIN_TILE)
    tile_rows = tile // arguments["PADDED"]
    per_thread = 32 if call.gate is None else 16  # the sigmoid needs registers
    _normalize(
        (-(-arguments["rows"] // tile_rows),),
        **arguments,
        eps=call.eps,
        y=out.y,
        total=out.total,
        stats=out.stats,
        ROWS=tile_rows,
        num_warps=min(tile // (32 * per_thread), 16),
    )


@Kernel
def _normalize(
    x: RowsArgument,
    residual: RowsArgument,
    gate: RowsArgument,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.int64,
    eps: tl.float32,
    weight_offset: tl.float32,
    y: tl.tensor,
    total: tl.tensor,
    stats: tl.tensor,
    CENTRED: tl.constexpr,
    SIGMOID: tl.constexpr,
    WEIGHT_DTYPE: tl.constexpr,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: one program for ROWS rows. BEFORE and AFTER are the roundings around the weight."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column, exists = tl.arange(0, PADDED)[None, :], (row < rows)[:, None]
    mask = exists & (column < WIDTH)
    values = load_tile(x, row, column, mask, ALIGNED).to(tl.float32)
    if gate is not None:
        gates = load_tile(gate, row, column, mask, ALIGNED)
    if residual is not None:
        values += load_tile(residual, row, column, mask, ALIGNED).to(tl.float32)
        store_tile(total, row, column, values, mask, WIDTH, ALIGNED)
        values = rounded(values, total.dtype.element_ty)

    if CENTRED:
        mean = row_means(values, column, WIDTH)
        values -= spread(mean, values)
    rstd = divide(1.0, sqrt(row_means(values * values, column, WIDTH) + eps))
    values = rounded(values * spread(rstd, values), BEFORE)
    if weight is not None:
        values *= load_vector(weight, column, WEIGHT_DTYPE, WIDTH, ALIGNED) + weight_offset
    if bias is not None:
        values = rounded(values, AFTER) + load_vector(bias, column, WEIGHT_DTYPE, WIDTH, ALIGNED)
    if gate is not None:
        values = rounded(values, AFTER) * activation(gates, SIGMOID)[0]
    store_tile(y, row, column, values, mask, WIDTH, ALIGNED)

    if stats is not None:
        tl.store(stats + row[:, None] * (1 + CENTRED), tl.reshape(rstd, (ROWS, 1)), mask=exists)
        if CENTRED:
            tl.store(stats + row[:, None] * 2 + 1, tl.reshape(mean, (ROWS, 1)), mask=exists)
