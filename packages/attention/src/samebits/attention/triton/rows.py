"""Addresses the rows of `[B, T, H, D]` tensors, and of pages."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.availability import interpreting
from samebits.core.layout import starts_rows_on_vectors
from samebits.core.triton import disguised, undisguised

VECTOR = tl.constexpr(8)  # elements in 16 bytes
_PAGES_CHECKED = tl.constexpr(256)  # at a time
_COMPILING = tl.constexpr(not interpreting())


class Strided(NamedTuple):
    """A kernel argument. Its disguised strides count vectors, so rows are known to be aligned."""

    data: Any
    batch_stride: Any  # between pages, in a pool
    row_stride: Any
    head_stride: Any


class Pages(NamedTuple):
    """One sequence's row of the block table."""

    table: Any
    size: Any
    pool: Any  # the number of pages


def strided_argument(x: Tensor) -> Strided:
    """Copies a tensor whose rows can't be read in vectors."""
    if not starts_rows_on_vectors(x) or x.stride(1) >= 2**31:
        x = x.clone(memory_format=torch.contiguous_format)
    return Strided(x, *(disguised(stride // VECTOR.value) for stride in x.stride()[:3]))


@triton.jit
def afresh(x: tl.tensor) -> tl.tensor:
    """An int32, which the compiler takes for a new value.

    Else it computes what follows from x before a loop, and spills that to keep it until after.
    """
    if _COMPILING:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, False, 1)
    return x


@triton.jit
def row_addresses(
    x: Strided, batch: tl.tensor, row: tl.tensor, head: tl.tensor, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """`[rows, BLOCK_D]`. Each index is a scalar or a vector, and one at least is a vector."""
    start = batch * undisguised(x.batch_stride) + head * undisguised(x.head_stride)
    # A product of two int32 values is one instruction.
    start += row.to(tl.int64) * undisguised(x.row_stride).to(tl.int32).to(tl.int64)
    return tl.multiple_of(x.data + start * VECTOR, 16)[:, None] + tl.arange(0, BLOCK_D)[None, :]


@triton.jit
def row_mask(wanted: tl.tensor, head_size: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tensor:
    return wanted[:, None] & (tl.arange(0, BLOCK_D) < head_size // VECTOR * VECTOR)[None, :]


@triton.jit
def load_rows(
    x: Strided,
    batch: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    head_size: tl.tensor,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Zeros stand for unwanted rows, and for channels past the head size."""
    source = row_addresses(x, batch, row, head, BLOCK_D)
    return tl.load(source, row_mask(wanted, head_size, BLOCK_D), 0.0)


@triton.jit
def store_rows(
    x: Strided,
    batch: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    head_size: tl.tensor,
    values: tl.tensor,
) -> None:
    target = row_addresses(x, batch, row, head, values.shape[1])
    tl.store(target, values, row_mask(wanted, head_size, values.shape[1]))


@triton.jit
def locate_keys(pages: Pages, key: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Each key's page, its row there, and whether that page is in the pool."""
    index = (key.to(tl.uint32) // pages.size.to(tl.uint32)).to(tl.int32)
    page = tl.load(pages.table + index, wanted, 0)
    return page, key - index * pages.size, (page >= 0) & (page < pages.pool)


@triton.jit
def has_bad_page(pages: Pages, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Whether one of these keys is on a page outside the pool."""
    stop = tl.where(start < end, tl.cdiv(end, pages.size), 0)
    bad = tl.zeros((_PAGES_CHECKED,), tl.int32)
    for first in range(start // pages.size, stop, _PAGES_CHECKED):
        page = tl.load(pages.table + tl.minimum(first + tl.arange(0, _PAGES_CHECKED), stop - 1))
        bad |= ((page < 0) | (page >= pages.pool)).to(tl.int32)
    return tl.max(bad, 0) != 0
