"""Describes a call's tensors to a kernel, so that each is read where it lies."""

from typing import NamedTuple

from torch import Tensor

from samebits.adaln.layout import Layout, Tables
from samebits.core.layout import VECTOR_BYTES, as_rows

VECTOR = 8  # columns


class View(NamedTuple):
    """Rows of unit stride, found by a token's sample, position and bank."""

    tensor: Tensor
    sample_stride: int
    position_stride: int
    bank_stride: int


def token_views(*tensors: Tensor | None) -> list[View | None]:
    """Of `[B, S, H]` tensors."""
    return [None if tensor is None else _by_token(tensor) for tensor in tensors]


def table_views(tables: Tables, rows_by: str, layout: Layout) -> list[View | None]:
    views: list[View | None] = []
    for table in tables:
        if table is None or (rows_by == "token" and table.ndim == 3):
            views += token_views(table)
            continue
        table = _with_unit_stride(table)
        if table.ndim == 3 and layout.banks > 1:  # [R, B, H]
            views.append(
                View(table, table.stride(1) if layout.groups > 1 else 0, 0, table.stride(0))
            )
            continue
        stride = table.stride(0) if table.numel() > layout.width else 0
        views.append(View(table, stride if rows_by == "sample" else 0, 0, stride * layout.groups))
    return views


def all_aligned(width: int, views: list[View | None]) -> bool:
    """Whether every row is made of whole, aligned vectors."""
    steps = 0
    for view in views:
        if view is not None:
            tensor, sample, position, bank = view
            steps |= tensor.data_ptr() | (sample | position | bank) * tensor.itemsize
    return width % VECTOR == 0 and steps % VECTOR_BYTES == 0


def _by_token(tensor: Tensor) -> View:
    tensor = _with_unit_stride(tensor)
    (batch, length, _), (sample, position, _) = tensor.shape, tensor.stride()
    return View(tensor, sample if batch > 1 else 0, position if length > 1 else 0, 0)


def _with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else as_rows(tensor).tensor
