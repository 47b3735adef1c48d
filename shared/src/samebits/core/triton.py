"""Launching Triton kernels without specialising on sizes, and addressing their rows and tiles."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import triton
import triton.language as tl

from samebits.core.availability import interpreting
from samebits.core.layout import Rows

if interpreting():
    from samebits.core.testing.interpreter import install_shim

    install_shim()

TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

_DISGUISE = tl.constexpr(1 << 62)


class Kernel:
    """Decorates a kernel, which is then launched as `kernel(grid, name=value, ...)`.

    Products and sums are never fused, and only constexpr arguments, dtypes and None specialise it,
    so a new size compiles nothing. Annotate scalars (`tl.int64`, `tl.float32`), and state
    alignment with a constexpr flag and `row_start`, `aligned_start` and `whole_vectors`.
    """

    OPTIONS: ClassVar = {"enable_fp_fusion": False}

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        run_time = [each.name for each in parameters if each.annotation is not tl.constexpr]
        self.name = f"{function.__module__}.{function.__name__}"
        self.jit = triton.jit(function, do_not_specialize=run_time)

    def __call__(self, grid: tuple[int, ...], **arguments: Any) -> Any:
        """Returns the compiled variant that it launched; None in the interpreter."""
        return self.jit.run(grid=grid, warmup=False, **self.OPTIONS, **arguments)


class RowsArgument(NamedTuple):
    """A `layout.Rows` as one kernel argument, to be read with `row_start`."""

    data: Any
    inner: Any
    middle: Any
    inner_stride: Any
    middle_stride: Any
    outer_stride: Any


def rows_argument(rows: Rows) -> RowsArgument:
    return RowsArgument(rows.tensor, *map(disguised, rows[3:]))


def next_power_of_2(n: int) -> int:
    """For n >= 1. Triton's own goes through its constexpr wrapper on every launch."""
    return 1 << (n - 1).bit_length()


def disguised(value: int) -> int:
    """Encodes an integer that is passed inside a tuple. The kernel decodes it with `undisguised`.

    Triton specialises on a tuple's integers despite `do_not_specialize`: on being 1, a multiple of
    16, or 64-bit. Every encoded value is a 64-bit multiple of 16, so all share one binary.
    """
    return value << 4 | _DISGUISE.value


@triton.jit
def undisguised(value: tl.tensor) -> tl.tensor:
    return (value ^ _DISGUISE) >> 4


@triton.jit
def row_and_tile(tiles_per_row: tl.tensor) -> tl.tuple:
    """This program's row, as int64, and its tile, in a one-axis grid of rows x tiles."""
    return (tl.program_id(0) // tiles_per_row).to(tl.int64), tl.program_id(0) % tiles_per_row


@triton.jit
def load_or(values: tl.tensor, index: tl.tensor, default: tl.tensor) -> tl.tensor:
    """`values[index]`, or `default` if `values` is None."""
    if values is not None:
        default = tl.load(values + index)
    return default


@triton.jit
def row_offsets(rows: RowsArgument, row: tl.tensor) -> tl.tensor:
    """Where rows start, in elements. `row` is int64: a scalar, or a block of any shape."""
    inner, middle = undisguised(rows.inner), undisguised(rows.middle)
    inner_stride = undisguised(rows.inner_stride)
    offset = row * inner_stride
    if middle > 1:  # most tensors have one level, and skip the divisions
        above = row // inner
        outer = above // middle
        offset = (row - above * inner) * inner_stride + outer * undisguised(rows.outer_stride)
        offset += (above - outer * middle) * undisguised(rows.middle_stride)
    return offset


@triton.jit
def row_start(rows: RowsArgument, row: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """The addresses of rows, given as an int64 scalar or vector."""
    return aligned_start(rows.data, row_offsets(rows, row), ALIGNED)


@triton.jit
def aligned_start(base: tl.tensor, offset: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """`base + offset`, with a hint that it is 16-byte aligned if ALIGNED.

    Adding a scalar to the result loses the hint, so put the whole offset in here.
    """
    start = base + offset
    if ALIGNED:
        start = tl.multiple_of(start, 16)
    return start


@triton.jit
def whole_vectors(width: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """A width or stride, which if ALIGNED the compiler sees to be whole 16-byte vectors of `like`.

    Without that, a mask or a stride makes it load element by element.
    """
    if ALIGNED:
        VECTOR: tl.constexpr = 128 // like.dtype.element_ty.primitive_bitwidth
        width = width // VECTOR * VECTOR
    return width
