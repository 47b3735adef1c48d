"""The forward kernel for training, and for prefill of any chunk."""

import triton.language as tl

from samebits.attention.triton.rows import (
    Pages,
    Strided,
    afresh,
    has_bad_page,
    load_rows,
    store_rows,
)
from samebits.attention.triton.sequences import (
    Indices,
    Sequences,
    clamped,
    find_block,
    integer,
    is_padding,
    keys_seen,
    read_index,
    sequence_at,
)
from samebits.attention.triton.softmax import SEGMENT, Keys, attend, empty, finish, fold
from samebits.core.numerics.triton import INF, nan
from samebits.core.triton import Kernel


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
    block_table: tl.tensor,
    table_stride: tl.int64,
    page_size: tl.int32,
    pool_pages: tl.int32,
    kv_heads: tl.int32,
    ratio: tl.int32,
    head_size: tl.int32,
    scale: tl.float32,
    softcap: tl.tensor,
    most_decoded: tl.int32,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Grid: blocks of rows x KV heads, from the last block, which sees the most keys.

    A row is a query and one of the `ratio` heads that share the KV head. Sequences of up to
    `most_decoded` queries are left to the decode kernel.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, rows = program % kv_heads, integer(sequences.query_rows)
    starts, ends = sequences.query_starts, sequences.query_ends
    s, block, entry_block = find_block(sequences, starts, rows, ratio, program // kv_heads, BLOCK_M)
    sequence = sequence_at(sequences, s)
    lse += sequence.batch.to(tl.int64) * kv_heads * ratio * rows

    index = entry_block * BLOCK_M + tl.arange(0, BLOCK_M)
    row, head = index // ratio, kv_head * ratio + index % ratio
    padding = is_padding(sequences, starts, ends, rows, s, row)
    zeros = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    store_rows(result, sequence.batch, row, head, padding, head_size, zeros)
    tl.store(lse + head * rows + row, INF, padding)
    if (block * BLOCK_M >= sequence.queries * ratio) | (sequence.queries <= most_decoded):
        return

    index = block * BLOCK_M + tl.arange(0, BLOCK_M)
    query, head = index // ratio, kv_head * ratio + index % ratio
    row, real = sequence.query_start + query, query < sequence.queries
    queries = load_rows(q, sequence.batch, row, head, real, head_size, BLOCK_D)

    start, shared_end = keys_seen(sequences, sequence, block * BLOCK_M // ratio)
    last_query = tl.minimum((block * BLOCK_M + BLOCK_M - 1) // ratio, sequence.queries - 1)
    shared_start, end = keys_seen(sequences, sequence, last_query)
    dropped = (read_index(dropped_keys, s, 0) & (SEGMENT - 1)).to(tl.int32)
    keys = Keys(k, v, sequence.batch, sequence.key_start, kv_head, head_size, dropped, start, end)
    pages = None
    if block_table is not None:
        pages = Pages(block_table + s * table_stride, page_size, pool_pages)

    # Every row sees all of the inner tiles. Those before and after them need a mask.
    first_tile, end_tile = (start + dropped) // BLOCK_N, tl.cdiv(end + dropped, BLOCK_N)
    first_inner = tl.cdiv(shared_start + dropped, BLOCK_N)
    end_inner = clamped((shared_end + dropped) // BLOCK_N, first_inner, end_tile)
    total, segment = empty(BLOCK_M, BLOCK_D), empty(BLOCK_M, BLOCK_D)
    seen = keys_seen(sequences, sequence, query)
    # A loop, so that the masked tiles' code is compiled once.
    for after in range((first_tile == first_inner).to(tl.int32), 2):
        first_masked = tl.where(after == 1, end_inner, first_tile)
        end_masked = tl.where(after == 1, end_tile, first_inner)
        total, segment = attend(
            total, segment, queries, keys, pages, first_inner, first_masked, None, scale, softcap,
            BLOCK_N, STAGES,
        )  # fmt: skip
        total, segment = attend(
            total, segment, queries, keys, pages, first_masked, end_masked, seen, scale, softcap,
            BLOCK_N, 1,
        )  # fmt: skip

    maximum, weights, values = fold(total, segment)
    if block_table is not None:
        bad = has_bad_page(pages, first_inner * BLOCK_N, end_inner * BLOCK_N)
        weights = tl.where(bad, nan(), weights)
    index = afresh(block) * BLOCK_M + tl.arange(0, BLOCK_M)
    query, head = index // afresh(ratio), kv_head * ratio + index % afresh(ratio)
    row, real = sequence.query_start + query, query < sequence.queries
    attended, logs = finish((maximum, weights, values), sinks, head, queries.dtype)
    store_rows(result, sequence.batch, row, head, real, head_size, attended)
    tl.store(lse + head * rows + row, logs, real)
