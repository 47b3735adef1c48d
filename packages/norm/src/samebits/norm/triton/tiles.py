"""What both directions do with a tile: whole rows, each padded to a power of two."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from samebits.core.layout import as_rows
from samebits.core.numerics.triton import (
    LOWEST_SIGMOID_ARGUMENT,
    divide,
    max_nan,
    rounded,
    times_sigmoid,
)
from samebits.core.triton import (
    TRITON_DTYPES,
    RowsArgument,
    aligned_start,
    row_start,
    rows_argument,
)
from samebits.norm.calls import Normalize, NormalizeGrad, eager_dtypes
from samebits.norm.contract import padded


def shared_arguments(
    call: Normalize | NormalizeGrad, views: dict[str, Tensor | None], **vectors: Tensor | None
) -> dict[str, Any]:
    """The kernel arguments for these `[..., H]` and `[H]` inputs, and for the call's options."""
    width = call.x.shape[-1]
    rows = {name: as_rows(x) for name, x in (views | vectors).items() if x is not None}
    before, after = eager_dtypes(call)
    return {
        **dict.fromkeys(views | vectors),
        **{name: rows_argument(x) if name in views else x.tensor for name, x in rows.items()},
        "rows": call.x.numel() // width,
        "weight_offset": call.weight_offset or -0.0,  # x + -0 is always x
        "CENTRED": call.centred,
        "SIGMOID": call.sigmoid,
        "WEIGHT_DTYPE": TRITON_DTYPES[call.weight_dtype],
        "BEFORE": TRITON_DTYPES[before],
        "AFTER": TRITON_DTYPES[after],
        "WIDTH": width,
        "PADDED": padded(width),
        "ALIGNED": width % 8 == 0 and all(x.aligned for x in rows.values()),
    }


@triton.jit
def load_tile(
    view: RowsArgument, row: tl.tensor, column: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    """In the stored type, with +0 outside the mask."""
    return _load(row_start(view, row, False)[:, None], column, mask, ALIGNED)


@triton.jit
def _load(start: tl.tensor, column: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    addresses = start + column
    if ALIGNED:  # a hint on the rows' starts alone is lost when a loop is pipelined
        addresses = tl.multiple_of(addresses, (16, 16))
    return tl.load(addresses, mask=mask, other=0.0)


@triton.jit
def store_tile(
    data: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Writes rows of a contiguous output, unless that is None."""
    if data is not None:
        tl.store(aligned_start(data, row * WIDTH, ALIGNED)[:, None] + column, values, mask=mask)


@triton.jit
def load_vector(
    data: tl.tensor,
    column: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The weight or bias, rounded to DTYPE."""
    return rounded(_load(data, column, column < WIDTH, ALIGNED).to(tl.float32), DTYPE)


@triton.jit
def row_means(values: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`[rows, 1, 1, ...]`, with an axis for each bit of a column's number. See `spread`."""
    if values.shape[1] > WIDTH:
        values = tl.where(column < WIDTH, values, 0.0)
    BITS: tl.constexpr = _log2(values.shape[1])
    values = tl.reshape(values, [values.shape[0]] + [2] * BITS)
    for axis in tl.static_range(BITS, 0, -1):  # neighbours first, as in `pairwise_sum`
        values = tl.sum(values, axis, keep_dims=True)
    return divide(values + 0.0, WIDTH * 1.0)


@triton.jit
def spread(per_row: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Repeats what came from `row_means` along each row, in the layout that the tile had.

    Broadcast from `[rows, 1]`, it can make the compiler give every thread a copy of the whole row.
    """
    bits = tl.broadcast_to(per_row, [like.shape[0]] + [2] * _log2(like.shape[1]))
    return tl.reshape(bits, like.shape)


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def activation(gate: tl.tensor, SIGMOID: tl.constexpr) -> tl.tuple:
    """Its value and its slope."""
    z = max_nan(gate.to(tl.float32), LOWEST_SIGMOID_ARGUMENT)
    if SIGMOID:
        value, _ = times_sigmoid(1.0, z)
        slope = value * (1.0 - value)
    else:
        value, slope = times_sigmoid(z, z)
    return value, slope
