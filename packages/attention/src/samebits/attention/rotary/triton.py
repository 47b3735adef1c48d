"""The Triton backend. A program takes a tile of tokens, and a few of their heads in turn."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.attention.rotary.calls import Rotate, Rotated, Write, Written, as_tokens, table_rows
from samebits.core.layout import starts_rows_on_vectors
from samebits.core.triton import (
    Kernel,
    RowsArgument,
    aligned_start,
    disguised,
    next_power_of_2,
    row_and_tile,
    row_offsets,
    rows_argument,
    undisguised,
    whole_vectors,
)

_TILE = 1024  # elements of a load: a vector for each thread


class _Heads(NamedTuple):
    first: RowsArgument
    stride: Any


class _Pool(NamedTuple):
    data: Any
    page_stride: Any
    row_stride: Any
    head_stride: Any


def rope(call: Rotate, out: Rotated, sign: float = 1.0) -> None:
    if call.x.numel() == 0:
        return
    x, (heads, size), pairs = as_tokens(call.x), call.x.shape[-2:], call.cos.shape[-1]
    cos, sin = table_rows(call.cos, call.x), table_rows(call.sin, call.x)
    tokens = max(_TILE // next_power_of_2(2 * pairs), 1)
    group = 4 if call.interleaved else 1  # heads that share a load of the tables
    _rope(
        (-(-cos.rows // tokens) * -(-heads // group),),
        x=_Heads(rows_argument(x.first_heads), disguised(x.head_stride)),
        cos_rows=rows_argument(cos),
        sin_rows=rows_argument(sin),
        result=out.result,
        count=cos.rows,
        heads=heads,
        sign=sign,
        SIZE=size,
        PAIRS=pairs,
        PAIRS_TILE=next_power_of_2(pairs),
        REST_TILE=next_power_of_2(max(size - 2 * pairs, 1)),
        TOKENS=tokens,
        HEADS=group,
        INTERLEAVED=call.interleaved,
        ALIGNED=x.aligned,
        TABLES_ALIGNED=cos.aligned and sin.aligned,
    )


def rope_backward(call: Rotate, out: Rotated) -> None:
    rope(call, out, sign=-1.0)


def write_kv(call: Write, out: Written) -> None:
    if call.k.numel() == 0 or call.key_pages.numel() == 0:
        return
    k, v, (pages, page_size, heads, size) = (
        as_tokens(call.k),
        as_tokens(call.v),
        call.key_pages.shape,
    )
    pools = (call.key_pages, call.value_pages)
    tokens = max(_TILE // next_power_of_2(size), 1)
    _write_kv(
        (-(-call.slots.numel() // tokens) * heads,),
        k=_Heads(rows_argument(k.first_heads), disguised(k.head_stride)),
        v=_Heads(rows_argument(v.first_heads), disguised(v.head_stride)),
        key_pages=_pool_argument(call.key_pages),
        value_pages=_pool_argument(call.value_pages),
        slots=call.slots,
        count=call.slots.numel(),
        heads=heads,
        pages=pages,
        page_size=page_size,
        SIZE=size,
        SIZE_TILE=next_power_of_2(size),
        TOKENS=tokens,
        ALIGNED=k.aligned and v.aligned and all(map(starts_rows_on_vectors, pools)),
    )


def _pool_argument(pool: Tensor) -> _Pool:
    return _Pool(pool, *map(disguised, pool.stride()[:3]))


@Kernel
def _rope(
    x: _Heads,
    cos_rows: RowsArgument,
    sin_rows: RowsArgument,
    result: tl.tensor,
    count: tl.int64,
    heads: tl.int32,
    sign: tl.float32,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIRS_TILE: tl.constexpr,
    REST_TILE: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALIGNED: tl.constexpr,
    TABLES_ALIGNED: tl.constexpr,
) -> None:
    tile, group = row_and_tile(tl.cdiv(heads, HEADS))
    tokens = tile * TOKENS + tl.arange(0, TOKENS)
    real, pairs = (tokens < count)[:, None], tl.arange(0, PAIRS_TILE)[None, :]
    in_table = real & (pairs < PAIRS)
    cos = tl.load(_starts(cos_rows, tokens, 0, TABLES_ALIGNED) + pairs, in_table).to(tl.float32)
    sin = (
        tl.load(_starts(sin_rows, tokens, 0, TABLES_ALIGNED) + pairs, in_table).to(tl.float32)
        * sign
    )
    for at in tl.static_range(HEADS):
        head = group * HEADS + at
        source = _starts(x.first, tokens, head * undisguised(x.stride), ALIGNED)
        target = aligned_start(result, (tokens * heads + head) * SIZE, ALIGNED)[:, None]
        present = real & (head < heads)
        if INTERLEAVED:
            channels = tl.arange(0, 2 * PAIRS_TILE)[None, :]
            mask = present & (channels < 2 * PAIRS)
            both = tl.load(source + channels, mask).to(tl.float32)
            a, b = tl.split(tl.reshape(both, (TOKENS, PAIRS_TILE, 2)))
            turned = tl.join(a * cos - b * sin, b * cos + a * sin)
            tl.store(target + channels, tl.reshape(turned, both.shape), mask)
        else:
            mask = present & (pairs < PAIRS)
            a = tl.load(source + pairs, mask).to(tl.float32)
            b = tl.load(source + (PAIRS + pairs), mask).to(tl.float32)
            tl.store(target + pairs, a * cos - b * sin, mask)
            tl.store(target + (PAIRS + pairs), b * cos + a * sin, mask)
        if 2 * PAIRS < SIZE:
            rest = 2 * PAIRS + tl.arange(0, REST_TILE)[None, :]
            copied = present & (rest < SIZE)
            tl.store(target + rest, tl.load(source + rest, copied), copied)


@Kernel
def _write_kv(
    k: _Heads,
    v: _Heads,
    key_pages: _Pool,
    value_pages: _Pool,
    slots: tl.tensor,
    count: tl.int64,
    heads: tl.int32,
    pages: tl.int64,
    page_size: tl.int64,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    TOKENS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    tile, head = row_and_tile(heads)
    tokens, channels = tile * TOKENS + tl.arange(0, TOKENS), tl.arange(0, SIZE_TILE)[None, :]
    real = (tokens < count)[:, None] & (channels < SIZE)
    slot = tl.load(slots + tokens, tokens < count, other=-1).to(tl.int64)
    keys = tl.load(_starts(k.first, tokens, head * undisguised(k.stride), ALIGNED) + channels, real)
    values = tl.load(
        _starts(v.first, tokens, head * undisguised(v.stride), ALIGNED) + channels, real
    )
    kept = real & ((slot >= 0) & (slot < pages * page_size))[:, None]
    page = slot // page_size
    row = slot - page * page_size
    tl.store(_slot_starts(key_pages, page, row, head, ALIGNED) + channels, keys, kept)
    tl.store(_slot_starts(value_pages, page, row, head, ALIGNED) + channels, values, kept)


@triton.jit
def _starts(
    rows: RowsArgument, tokens: tl.tensor, offset: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    """The tokens' addresses, as a column."""
    return (
        rows.data + whole_vectors(row_offsets(rows, tokens) + offset, rows.data, ALIGNED)[:, None]
    )


@triton.jit
def _slot_starts(
    pool: _Pool, page: tl.tensor, row: tl.tensor, head: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    offsets = page * undisguised(pool.page_stride) + row * undisguised(pool.row_stride)
    offsets += head * undisguised(pool.head_stride)
    return aligned_start(pool.data, offsets, ALIGNED)[:, None]
