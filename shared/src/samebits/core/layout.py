"""Describes a `[..., width]` view to a kernel, so that it is read where it lies."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

VECTOR_BYTES = 16
_LEVELS = 3


class Rows(NamedTuple):
    """Rows of unit stride, numbered through at most three strided levels: outer, middle, inner."""

    tensor: Tensor
    rows: int
    width: int
    inner: int
    middle: int
    inner_stride: int
    middle_stride: int
    outer_stride: int

    @property
    def aligned(self) -> bool:
        """Whether every row starts and ends on a vector boundary."""
        steps = self.width | self.inner_stride | self.middle_stride | self.outer_stride
        return (self.tensor.data_ptr() | steps * self.tensor.element_size()) % VECTOR_BYTES == 0


def as_rows(tensor: Tensor) -> Rows:
    """For a non-empty tensor. Copies if the last stride isn't 1, or three levels aren't enough."""
    shape = tensor.shape
    width = shape[-1] if shape else 1
    rows = tensor.numel() // width
    if not tensor.is_contiguous():
        if 0 in tensor.stride()[:-1] and _levels(tensor) is None:  # copy repeated rows once
            distinct = (slice(None) if stride else slice(1) for stride in tensor.stride()[:-1])
            tensor = tensor[tuple(distinct)].contiguous().expand_as(tensor)
        if levels := _levels(tensor):
            (inner, inner_stride), (middle, middle_stride), (_, outer_stride) = levels
            strides = (inner_stride, middle_stride, outer_stride)
            return Rows(tensor, rows, width, inner, middle, *strides)
        tensor = tensor.contiguous()
    return Rows(tensor, rows, width, rows, 1, width, 0, 0)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def contiguous_like(tensor: Tensor) -> Tensor:
    """Uninitialised. It takes half the time of `new_empty(tensor.shape)`."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def starts_rows_on_vectors(tensor: Tensor) -> bool:
    """Whether each row has unit stride, and an address that a vector may be read from."""
    sizes, steps, offsets = tensor.shape, tensor.stride(), tensor.data_ptr()
    for size, step in zip(sizes[:-1], steps, strict=False):
        offsets |= step * tensor.itemsize if size > 1 else 0
    return steps[-1] == 1 and offsets % VECTOR_BYTES == 0


def writable_in_place(tensor: Tensor) -> bool:
    """Whether `as_rows` makes no copy, and no two elements share an address."""
    return tensor.is_contiguous() or (not overlaps_itself(tensor) and _levels(tensor) is not None)


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether a step along one dimension can land among the elements of the smaller strides."""
    if tensor.is_contiguous():
        return False
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += (size - 1) * stride
    return False


def span_bytes(tensor: Tensor) -> int:
    """From a non-empty tensor's first byte to just past its last, gaps included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def row_batches(tensor: Tensor) -> Iterator[tuple[slice, tuple[Any, ...]]]:
    """Cuts the rows of a non-empty `[..., width]` so that a reference's temporaries stay small.

    Yields row numbers, and the index that reads or writes those rows of `tensor[None]` as
    `[n, width]`. What it reads may be a view.
    """
    rows = tensor.numel() // tensor.shape[-1]
    elements = 2**17 if tensor.is_cpu else 2**25  # a CPU's cache; enough to hide a GPU's launches
    batch = max(1, elements // tensor.shape[-1])
    for start in range(0, rows, batch):
        stop = min(start + batch, rows)
        *outer, inner = (1, *tensor.shape[:-1])
        number: Tensor | int
        index: list[Any] = []
        if (first := start % inner) + stop - start <= inner:  # a slice is much faster than a gather
            number, index = start // inner, [slice(first, first + stop - start)]
        else:
            number, outer = torch.arange(start, stop, device=tensor.device), [*outer, inner]
        for size in reversed(outer):
            index.append(number % size)
            number = number // size
        yield slice(start, stop), tuple(reversed(index))


def _levels(tensor: Tensor) -> list[tuple[int, int]] | None:
    """Three (size, stride) pairs, innermost first, that reach every row; None if none do."""
    if tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
        return None
    levels: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape[-2::-1], tensor.stride()[-2::-1], strict=True):
        if size == 1:
            continue
        if levels and stride == levels[-1][0] * levels[-1][1]:
            levels[-1] = (levels[-1][0] * size, levels[-1][1])
        else:
            levels.append((size, stride))
    return levels + [(1, 0)] * (_LEVELS - len(levels)) if len(levels) <= _LEVELS else None
