"""Where a call's sequences lie, which program takes which rows, and which keys a query sees."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.attention.calls import Attention, AttentionGrad, count_key_rows, count_sequences
from samebits.attention.triton.rows import Strided, divided, integer, store_rows
from samebits.core.numerics.triton import INF
from samebits.core.triton import disguised, undisguised

_SEARCH_WIDTH = tl.constexpr(256)


class Indices(NamedTuple):
    """An `[S]` tensor by its address, so that int32, int64 and None share one binary."""

    address: Any
    stride: Any  # in bytes
    itemsize: Any  # 0 for None


class Sequences(NamedTuple):
    """A kernel argument. Its integers are disguised, and read with `integer`."""

    query_starts: Indices
    query_ends: Indices
    key_starts: Indices
    key_ends: Indices
    number: Any
    query_rows: Any
    key_rows: Any
    packed: Any
    causal: Any
    window: Any  # the most keys that a query sees


class Sequence(NamedTuple):
    batch: Any
    query_start: Any
    queries: Any
    key_start: Any
    keys: Any


def indices_argument(x: Tensor | None) -> Indices:
    fields = (0, 0, 0) if x is None else (x.data_ptr(), x.stride(0) * x.itemsize, x.itemsize)
    return Indices(*map(disguised, fields))


def sequences_argument(call: Attention | AttentionGrad) -> Sequences:
    bounds = (call.query_starts, call.query_ends, call.key_starts, call.key_ends)
    key_rows = count_key_rows(call)
    window = min(call.window or key_rows, key_rows)
    numbers = (count_sequences(call), call.q.shape[1], key_rows, call.packed, call.causal, window)
    return Sequences(*map(indices_argument, bounds), *map(disguised, numbers))


def count_blocks(call: Attention | AttentionGrad, rows: int, block: int) -> int:
    """The blocks that `find_block` numbers. Each packed sequence may cut one in two."""
    blocks, sequences = -(-rows // block), count_sequences(call)
    return blocks + sequences if call.packed else blocks * sequences


@triton.jit
def read_index(x: Indices, at: tl.tensor, missing: tl.tensor) -> tl.tensor:
    """`x[at]` as int64."""
    address, itemsize = undisguised(x.address) + at * undisguised(x.stride), integer(x.itemsize)
    narrow = tl.load(address.to(tl.pointer_type(tl.int32)), itemsize == 4, missing)
    wide = tl.load(address.to(tl.pointer_type(tl.int64)), itemsize == 8, 0)
    return tl.where(itemsize == 8, wide, narrow.to(tl.int64))


@triton.jit
def clamped(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high).to(tl.int32)


@triton.jit
def read_range(starts: Indices, ends: Indices, s: tl.tensor, rows: tl.tensor) -> tl.tuple:
    start = clamped(read_index(starts, s, 0), 0, rows)
    return start, clamped(read_index(ends, s, rows), start, rows)


@triton.jit
def sequence_at(sequences: Sequences, s: tl.tensor) -> Sequence:
    """Clamped, so that no bad offset leads out of bounds. `s` is a scalar or a vector."""
    query_start, query_end = read_range(
        sequences.query_starts, sequences.query_ends, s, integer(sequences.query_rows)
    )
    key_start, key_end = read_range(
        sequences.key_starts, sequences.key_ends, s, integer(sequences.key_rows)
    )
    batch = tl.where(integer(sequences.packed) != 0, 0, s)
    return Sequence(batch, query_start, query_end - query_start, key_start, key_end - key_start)


@triton.jit
def find_block(
    sequences: Sequences,
    starts: Indices,
    rows: tl.tensor,
    ratio: tl.tensor,
    number: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """A block's sequence, its place there, and its place in the batch entry.

    A token has `ratio` rows. Blocks count from their sequence's start, and some lie past its end.
    """
    if integer(sequences.packed) != 0:
        # Sequence s begins at block `start // BLOCK + s`, which leaves room for all its rows.
        last = integer(sequences.number) - 1
        found = tl.zeros((_SEARCH_WIDTH,), tl.int32)
        for first in range(0, last + 1, _SEARCH_WIDTH):
            each = tl.minimum(first + tl.arange(0, _SEARCH_WIDTH), last)
            begins = clamped(read_index(starts, each, 0), 0, rows) * ratio // BLOCK + each
            found = tl.where(begins <= number, each, found)
        s = tl.max(found, 0)
        block = number - (clamped(read_index(starts, s, 0), 0, rows) * ratio // BLOCK + s)
        block = tl.where(block < 0, tl.cdiv(rows * ratio, BLOCK), block)
    else:
        blocks = tl.cdiv(rows * ratio, BLOCK)
        s, block = divided(number, blocks)
        number = block
    return s, block, tl.minimum(number, tl.cdiv(rows * ratio, BLOCK))


@triton.jit
def filled_rows(
    sequences: Sequences, starts: Indices, ends: Indices, rows: tl.tensor, s: tl.tensor
) -> tl.tuple:
    """The start and end of the rows in any sequence, in the batch entry that holds sequence `s`."""
    packed = integer(sequences.packed) != 0
    start = read_range(starts, ends, tl.where(packed, 0, s), rows)[0]
    end = read_range(starts, ends, tl.where(packed, integer(sequences.number) - 1, s), rows)[1]
    return start, end


@triton.jit
def block_rows(
    block: tl.tensor, kv_head: tl.tensor, ratio: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Each row's token and head. A token has a row for each of the `ratio` heads of a KV head."""
    token, in_group = divided(block * BLOCK + tl.arange(0, BLOCK), ratio)
    return token, kv_head * ratio + in_group


@triton.jit
def clear_padding(
    x: Strided,
    lse: tl.tensor,
    batch: tl.tensor,
    filled: tl.tuple,
    rows: tl.tensor,
    block: tl.tensor,
    kv_head: tl.tensor,
    ratio: tl.tensor,
    head_size: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """In a block of a batch entry, sets the rows in no sequence to zeros, and their lse to +inf."""
    start, end = filled
    if (block * BLOCK < start * ratio) | (block * BLOCK + BLOCK > end * ratio):
        row, head = block_rows(block, kv_head, ratio, BLOCK)
        padding = (row < start) | ((row >= end) & (row < rows))
        store_rows(x, batch, row, head, padding, head_size, tl.zeros((BLOCK, BLOCK_D), tl.float32))
        if lse is not None:
            tl.store(lse + head * rows + row, INF, padding)


@triton.jit
def keys_of_block(
    sequences: Sequences,
    sequence: Sequence,
    block: tl.tensor,
    ratio: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The start and end of the keys that any row sees, and of those that every row sees."""
    first, last = divided(block * BLOCK, ratio)[0], divided(block * BLOCK + BLOCK - 1, ratio)[0]
    start, shared_end = keys_seen(sequences, sequence, first)
    shared_start, end = keys_seen(sequences, sequence, tl.minimum(last, sequence.queries - 1))
    return start, end, shared_start, shared_end


@triton.jit
def keys_seen(sequences: Sequences, sequence: Sequence, query: tl.tensor) -> tl.tuple:
    """The start and end of a query's keys. Both count from the sequence's first."""
    own_end = clamped(sequence.keys - sequence.queries + query + 1, 0, sequence.keys)
    end = tl.where(integer(sequences.causal) != 0, own_end, sequence.keys)
    return tl.maximum(end - integer(sequences.window), 0), end


@triton.jit
def within(start: tl.tensor, count: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """A tile's mask, which holds `count` columns from each row's `start`."""
    # In a product's result, bits 1 and 2 of a column follow the thread. Apart from them it is a
    # constant, which takes no register.
    column = tl.arange(0, COLUMNS)[None, :]
    distance = ((column & 6) - start[:, None]) + (column & ~6)
    return distance.to(tl.uint32) < (count + tl.zeros_like(start)).to(tl.uint32)[:, None]
