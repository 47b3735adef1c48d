"""Addresses the rows of `[B, T, H, D]` tensors, and of pages."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.availability import interpreting
from samebits.core.layout import starts_rows_on_vectors
from samebits.core.numerics.triton import nan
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
    """A block table. As a kernel argument its integers are disguised, and `pages_of` reads it."""

    table: Any
    stride: Any
    pool: Any  # the number of pages
    size: Any
    # Below 2^30, `key // size` is `key * reciprocal >> shift`, which is two instructions.
    reciprocal: Any
    shift: Any


def pages_argument(table: Tensor, pool: int, size: int) -> Pages:
    shift = 30 + (size - 1).bit_length()
    numbers = (table.stride(0), pool, size, -(-(1 << shift) // size), shift)
    return Pages(table, *map(disguised, numbers))


def strided_argument(x: Tensor) -> Strided:
    """Copies a tensor whose rows can't be read in vectors."""
    if not starts_rows_on_vectors(x) or max(x.stride()) >= 2**32 * VECTOR.value:
        x = x.clone(memory_format=torch.contiguous_format)
    return Strided(x, *(disguised(stride // VECTOR.value) for stride in x.stride()[:3]))


@triton.jit
def integer(value: tl.tensor) -> tl.tensor:
    return undisguised(value).to(tl.int32)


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
    return tl.cast(x, tl.uint32).to(tl.int64)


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
def pages_of(pages: Pages, s: tl.tensor) -> Pages:
    """Sequence `s`'s row of the table."""
    return Pages(
        pages.table + s * undisguised(pages.stride),
        0,
        integer(pages.pool),
        integer(pages.size),
        integer(pages.reciprocal),
        integer(pages.shift),
    )


@triton.jit
def locate_keys(
    pages: Pages, first: tl.tensor, start: tl.tensor, end: tl.tensor, KEYS: tl.constexpr
) -> tl.tuple:
    """For a tile: each key's page, its row there, its flag, and the sum of the flags.

    A flag is 0, or NaN for a page outside the pool, which is replaced by page 0. Only the entries
    of the keys from `start` to `end` are read; with an `end` of None, all of them.
    """
    run_of_key = tl.arange(0, KEYS) // _RUN
    page, row = tl.zeros((KEYS,), tl.int32), tl.zeros((KEYS,), tl.int32)
    flags, flag_sum = tl.zeros((KEYS,), tl.float32), 0.0
    for run in tl.static_range(KEYS // _RUN):
        key = first + run * _RUN
        index = (_wide(key) * _wide(pages.reciprocal) >> pages.shift).to(tl.int32)
        if end is None:
            entry = tl.load(pages.table + index)
        else:
            entry = tl.load(pages.table + index, between(key, start - (_RUN - 1), end), 0)
        in_pool = (entry >= 0) & (entry < pages.pool)
        page = tl.where(run_of_key == run, tl.where(in_pool, entry, 0).to(tl.int32), page)
        row = tl.where(run_of_key == run, key - index * pages.size, row)
        flag = tl.where(in_pool, 0.0, nan())
        flags, flag_sum = tl.where(run_of_key == run, flag, flags), flag_sum + flag
    return page, row + tl.arange(0, KEYS) % _RUN, flags, flag_sum


@triton.jit
def between(x: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """`start <= x < end` in one comparison, given `start <= end`."""
    return (x - start).to(tl.uint32) < (end - start).to(tl.uint32)


@triton.jit
def divided(x: tl.tensor, divisor: tl.tensor) -> tl.tuple:
    """The quotient and remainder of x >= 0, in half the instructions of a signed division."""
    quotient = (tl.cast(x, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)
    return quotient, x - quotient * divisor
