"""Launches Triton kernels so that neither their bits nor their compilation follow the data."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import triton
import triton.language as tl

from samebits.core.availability import interpreting
from samebits.core.layout import Rows

if interpreting():
    from samebits.core.testing.interpreter import install_shim

    install_shim()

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


def disguised(value: int) -> int:
    """A size as a large multiple of 16: Triton always specialises on the integers in a tuple."""
    return value << 4 | _DISGUISE.value


@triton.jit
def undisguised(value: tl.tensor) -> tl.tensor:
    return (value ^ _DISGUISE) >> 4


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
    """`base + offset`, known as 16-byte aligned if ALIGNED. Adding a scalar later loses that."""
    start = base + offset
    if ALIGNED:
        start = tl.multiple_of(start, 16)
    return start


@triton.jit
def whole_vectors(width: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """`width`, known to fill whole vectors of `like` if ALIGNED, so that masks don't split them."""
    if ALIGNED:
        VECTOR: tl.constexpr = 128 // like.dtype.element_ty.primitive_bitwidth
        width = width // VECTOR * VECTOR
    return width
