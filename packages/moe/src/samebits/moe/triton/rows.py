"""Tensors as kernel arguments, and single elements of their rows."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from samebits.core.layout import as_rows
from samebits.core.triton import RowsArgument, row_offsets, rows_argument


def narrow_rows(**tensors: Tensor | None) -> dict[str, RowsArgument | None]:
    """For tensors that are read element by element."""
    return {name: None if x is None else rows_argument(as_rows(x)) for name, x in tensors.items()}


def wide_rows(**tensors: Tensor | None) -> dict[str, Any]:
    """For tensors that are read in vectors if all are ALIGNED."""
    rows = {name: as_rows(x) for name, x in tensors.items() if x is not None}
    arguments = {name: rows_argument(rows[name]) if name in rows else None for name in tensors}
    return arguments | {"ALIGNED": all(each.aligned for each in rows.values())}


@triton.jit
def load_at(rows: RowsArgument, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Elements outside `mask` read as 0."""
    return tl.load(rows.data + row_offsets(rows, row.to(tl.int64)) + column, mask, other=0)
