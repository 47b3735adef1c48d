"""Loads and stores one token's row. Its bank is the table row that its index selects."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.adaln import calls
from samebits.adaln.views import View
from samebits.core.numerics.triton import rounded
from samebits.core.triton import aligned_start, disguised, next_power_of_2, undisguised

STATE_WIDTH = tl.constexpr(calls.STATE_WIDTH)


class Operands(NamedTuple):
    """Backward's tensors as one kernel argument. Those that are read are `ViewArgument`s."""

    x: Any
    branch: Any
    grad_y: Any
    grad_updated: Any
    grad_gate_copy: Any
    scale: Any
    gate: Any
    weight: Any
    state: Any
    grad_x: Any
    grad_branch: Any


class ViewArgument(NamedTuple):
    """A `View` as one kernel argument. No stride specialises the kernel."""

    data: Any
    sample_stride: Any
    position_stride: Any
    bank_stride: Any


def view_arguments(views: list[View | None]) -> list[ViewArgument | None]:
    return [view and ViewArgument(view.tensor, *map(disguised, view[1:])) for view in views]


def warps_for(width: int, columns_per_thread: int) -> int:
    """`num_warps` for a row. It affects only speed."""
    return min(max(next_power_of_2(width) // (32 * columns_per_thread), 1), 32)


@triton.jit
def token_coord(token: tl.tensor, length: tl.tensor, bank: tl.tensor) -> tl.tuple:
    """The sample, position and bank of int32 tokens in sequences of `length`."""
    sample = token // length
    return sample, token - sample * length, bank


@triton.jit
def row_start(view: ViewArgument, coord: tl.tuple, ALIGNED: tl.constexpr) -> tl.tensor:
    offset = coord[0] * undisguised(view.sample_stride) + coord[2] * undisguised(view.bank_stride)
    return aligned_start(view.data, offset + coord[1] * undisguised(view.position_stride), ALIGNED)


@triton.jit
def load_raw(
    view: ViewArgument,
    coord: tl.tuple,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    return tl.load(row_start(view, coord, ALIGNED) + column, mask=column < WIDTH, other=0.0)


@triton.jit
def load_row(
    view: ViewArgument,
    coord: tl.tuple,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """In float32, with +0 past the row's end."""
    return load_raw(view, coord, column, WIDTH, ALIGNED).to(tl.float32)


@triton.jit
def store_row(
    data: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Writes a row of a contiguous output, unless that is None."""
    if data is not None:
        start = aligned_start(data, row.to(tl.int64) * WIDTH, ALIGNED)
        tl.store(start + column, values, mask=column < WIDTH)


@triton.jit
def rounded_like(values: tl.tensor, like: tl.tensor, ENABLED: tl.constexpr = True) -> tl.tensor:
    """Rounds to the dtype that the pointer `like` points to."""
    if ENABLED:
        values = rounded(values, like.dtype.element_ty)
    return values
