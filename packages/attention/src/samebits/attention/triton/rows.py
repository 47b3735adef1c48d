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
_RUN = tl.constexpr(16)  # keys that always share a page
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
    if not starts_rows_on_vectors(x) or max(x.stride()) >= 2**32 * VECTOR.value:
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
def from_channel(x: Strided, channel: tl.tensor) -> Strided:
    return Strided(x.data + channel, x.batch_stride, x.row_stride, x.head_stride)


@triton.jit
def row_addresses(
    x: Strided, batch: tl.tensor, row: tl.tensor, head: tl.tensor, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """`[rows, BLOCK_D]`. Each index is a scalar or a vector, and one at least is a vector."""
    start = _wide(batch) * _wide(undisguised(x.batch_stride))
    start += _wide(head) * _wide(undisguised(x.head_stride))
    start += _wide(row) * _wide(undisguised(x.row_stride))
    return tl.multiple_of(x.data + start * VECTOR, 16)[:, None] + tl.arange(0, BLOCK_D)[None, :]


@triton.jit
def _wide(x: tl.tensor) -> tl.tensor:
    """As int64, with an upper half of 0: then a product of two is one instruction."""
    return x.to(tl.uint32).to(tl.int64)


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
def locate_keys(
    pages: Pages,
    first: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    KEYS: tl.constexpr,
    SYNC: tl.constexpr,
) -> tl.tuple:
    """For a tile: each key's page, its row there, whether that page is in the pool, and if all are.

    It reads only the entries of the keys from `start` to `end`; the others get one of those.
    """
    run = tl.arange(0, KEYS) // _RUN
    page, row = tl.zeros((KEYS,), tl.int32), tl.zeros((KEYS,), tl.int32)
    present, all_present = tl.zeros((KEYS,), tl.int1), tl.full((), True, tl.int1)
    if SYNC:
        if start < end:
            for each in tl.static_range(KEYS // _RUN):
                key = tl.minimum(tl.maximum(first + each * _RUN, start), end - 1)
                index = divided(key, pages.size)[0]
                entry = tl.load(pages.table + index)
                in_pool = (entry >= 0) & (entry < pages.pool)
                page = tl.where(run == each, entry.to(tl.int32), page)
                row = tl.where(run == each, first + each * _RUN - index * pages.size, row)
                present, all_present = (
                    tl.where(run == each, in_pool, present),
                    all_present & in_pool,
                )
    else:
        for each in tl.static_range(KEYS // _RUN):
            key = tl.minimum(tl.maximum(first + each * _RUN, start), end - 1)
            index = divided(key, pages.size)[0]
            entry = tl.load(pages.table + index, start < end, 0)
            in_pool = ((entry >= 0) & (entry < pages.pool)) | (start >= end)
            page = tl.where(run == each, entry.to(tl.int32), page)
            row = tl.where(run == each, first + each * _RUN - index * pages.size, row)
            present, all_present = tl.where(run == each, in_pool, present), all_present & in_pool
    return page, row + tl.arange(0, KEYS) % _RUN, present, all_present


@triton.jit
def divided(x: tl.tensor, divisor: tl.tensor) -> tl.tuple:
    """The quotient and remainder of x >= 0, in half the instructions of a signed division."""
    quotient = (tl.cast(x, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)
    return quotient, x - quotient * divisor
