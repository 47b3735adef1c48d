"""The forward kernel for training, and for prefill of any chunk."""

import triton.language as tl

from samebits.attention.triton.rows import (
    Pages,
    Strided,
    afresh,
    divided,
    from_channel,
    integer,
    load_rows,
    pages_of,
    store_rows,
)
from samebits.attention.triton.sequences import (
    Indices,
    Sequences,
    block_rows,
    clamped,
    clear_padding,
    filled_rows,
    find_block,
    keys_of_block,
    keys_seen,
    read_index,
    sequence_at,
)
from samebits.attention.triton.softmax import SEGMENT, Keys, attend, empty, finish, fold
from samebits.core.numerics.triton import nan
from samebits.core.triton import Kernel

# Registers hold two partial results of this width. Wider heads compute their weights twice.
CHANNELS_A_LAUNCH = tl.constexpr(128)


@Kernel
def prefill_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    result: Strided,
    lse: tl.tensor,
    sinks: tl.tensor,
    sequences: Sequences,
    dropped_keys: Indices,
    block_table: Pages,
    kv_heads: tl.int32,
    ratio: tl.int32,
    head_size: tl.int32,
    scale: tl.float32,
    softcap: tl.tensor,
    most_decoded: tl.int32,
    channel: tl.int32,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Grid: blocks of rows x KV heads, from the last block, which sees the most keys.

    A row is a query and one of the `ratio` heads that share the KV head. Sequences of up to
    `most_decoded` queries are left to the decode kernel. It writes the result from `channel` on.
    """
    number, kv_head = divided(tl.num_programs(0) - 1 - tl.program_id(0), kv_heads)
    starts, ends, rows = sequences.query_starts, sequences.query_ends, integer(sequences.query_rows)
    s, block, entry_block = find_block(sequences, starts, rows, ratio, number, BLOCK_M)
    sequence = sequence_at(sequences, s)
    lse += sequence.batch.to(tl.int64) * kv_heads * ratio * rows

    filled = filled_rows(sequences, starts, ends, rows, s)
    clear_padding(
        result, lse, sequence.batch, filled, rows, entry_block, kv_head, ratio, head_size, BLOCK_M,
        BLOCK_D,
    )  # fmt: skip
    if (block * BLOCK_M >= sequence.queries * ratio) | (sequence.queries <= most_decoded):
        return

    query, head = block_rows(block, kv_head, ratio, BLOCK_M)
    row, real = sequence.query_start + query, query < sequence.queries
    queries = load_rows(q, sequence.batch, row, head, real, head_size, BLOCK_D)

    start, end, shared_start, shared_end = keys_of_block(sequences, sequence, block, ratio, BLOCK_M)
    dropped = (read_index(dropped_keys, s, 0) & (SEGMENT - 1)).to(tl.int32)
    pages = None
    if block_table is not None:
        pages = pages_of(block_table, s)
    # Every row sees all of the inner tiles. Those before and after them need a mask.
    first_tile, end_tile = (start + dropped) // BLOCK_N, tl.cdiv(end + dropped, BLOCK_N)
    first_inner = tl.cdiv(shared_start + dropped, BLOCK_N)
    end_inner = clamped((shared_end + dropped) // BLOCK_N, first_inner, end_tile)
    seen = keys_seen(sequences, sequence, query)

    keys = Keys(
        k, from_channel(v, channel), sequence.batch, sequence.key_start, kv_head, head_size,
        head_size - channel, dropped, start, end,
    )  # fmt: skip
    BLOCK_V: tl.constexpr = min(BLOCK_D, CHANNELS_A_LAUNCH)
    total, segment = empty(BLOCK_M, BLOCK_V), empty(BLOCK_M, BLOCK_V)
    # A loop, so that the masked tiles' code is compiled once.
    for after in tl.range((first_tile == first_inner).to(tl.int32), 2, disable_licm=True):
        first_masked = tl.where(after == 1, end_inner, first_tile)
        end_masked = tl.where(after == 1, end_tile, first_inner)
        total, segment = attend(
            total, segment, queries, keys, pages, afresh(first_inner), first_masked, None, scale,
            softcap, BLOCK_N, STAGES,
        )  # fmt: skip
        total, segment = attend(
            total, segment, queries, keys, pages, first_masked, end_masked, seen, scale, softcap,
            BLOCK_N, 1,
        )  # fmt: skip

    query, head = block_rows(afresh(block), kv_head, afresh(ratio), BLOCK_M)
    row, real = sequence.query_start + query, query < sequence.queries
    maximum, weights, values = fold(total, segment)
    if BLOCK_V < BLOCK_D:  # a NaN in either launch takes the other's channels too
        earlier = tl.load(lse + head * rows + row, real & (channel > 0), 0.0)
        weights = tl.where(earlier == earlier, weights, nan())
        tl.debug_barrier()
    attended, logs = finish((maximum, weights, values), sinks, head, queries.dtype)
    part = from_channel(result, channel)
    store_rows(part, sequence.batch, row, head, real, head_size - channel, attended)
    tl.store(lse + head * rows + row, logs, real)
    if BLOCK_V < BLOCK_D:
        nans = tl.zeros((BLOCK_M, BLOCK_V), tl.float32) + nan()
        store_rows(result, sequence.batch, row, head, real & (logs != logs), channel, nans)
