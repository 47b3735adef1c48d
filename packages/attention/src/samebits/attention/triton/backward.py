"""The backward kernels. One program sums each gradient row, in an order that its sequence fixes.

So the queries' and the keys' kernels each compute the weights again, and nothing needs an atomic.
"""

import triton
import triton.language as tl

from samebits.attention.triton.rows import Strided, afresh, load_rows, store_rows
from samebits.attention.triton.sequences import (
    Sequence,
    Sequences,
    find_block,
    integer,
    is_padding,
    keys_seen,
    queries_seeing,
    sequence_at,
    within,
)
from samebits.attention.triton.softmax import logits_of, row_sums
from samebits.core.numerics.triton import INF, LOG2E, tree_sum
from samebits.core.triton import Kernel

# The statistics are `[records, H, 2, QUERIES_A_RECORD]`, and begin as zeros. They hold each query's
# lse and `-(upstream . result)`. A sequence has whole records, so a tile of them needs no mask.
QUERIES_A_RECORD = tl.constexpr(64)
_RECORDS_SUMMED = tl.constexpr(32)  # at a time


@Kernel
def grad_q_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    upstream: Strided,
    result: Strided,
    lse: tl.tensor,
    statistics: tl.tensor,
    grad_q: Strided,
    sequences: Sequences,
    kv_heads: tl.int32,
    ratio: tl.int32,
    head_size: tl.int32,
    scale: tl.float32,
    softcap: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Grid: as prefill's. It also writes the statistics."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, rows = program % kv_heads, integer(sequences.query_rows)
    starts, ends = sequences.query_starts, sequences.query_ends
    s, block, entry_block = find_block(sequences, starts, rows, ratio, program // kv_heads, BLOCK_M)
    sequence = sequence_at(sequences, s)
    batch = sequence.batch

    index = entry_block * BLOCK_M + tl.arange(0, BLOCK_M)
    row, head = index // ratio, kv_head * ratio + index % ratio
    padding = is_padding(sequences, starts, ends, rows, s, row)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    store_rows(grad_q, batch, row, head, padding, head_size, total)
    if block * BLOCK_M >= sequence.queries * ratio:
        return

    index = block * BLOCK_M + tl.arange(0, BLOCK_M)
    query, head = index // ratio, kv_head * ratio + index % ratio
    row, real = sequence.query_start + query, query < sequence.queries
    queries = load_rows(q, batch, row, head, real, head_size, BLOCK_D)
    grad_result = load_rows(upstream, batch, row, head, real, head_size, BLOCK_D)
    attended = load_rows(result, batch, row, head, real, head_size, BLOCK_D)
    deltas = row_sums(grad_result.to(tl.float32) * attended.to(tl.float32))
    logs = tl.load(lse + (batch.to(tl.int64) * kv_heads * ratio + head) * rows + row, real, INF)
    at = _statistics_at(statistics, sequences, sequence, s, query, head, kv_heads * ratio)
    tl.store(at, logs, real)
    tl.store(at + QUERIES_A_RECORD, tl.where(logs == INF, 0.0, deltas * -1.0), real)

    start, shared_end = keys_seen(sequences, sequence, block * BLOCK_M // ratio)
    last_query = tl.minimum((block * BLOCK_M + BLOCK_M - 1) // ratio, sequence.queries - 1)
    shared_start, end = keys_seen(sequences, sequence, last_query)
    seen = keys_seen(sequences, sequence, query)
    for tile in tl.range(start // BLOCK_N, tl.cdiv(end, BLOCK_N), num_stages=STAGES):
        key = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        key_row, wanted = sequence.key_start + key, (key >= start) & (key < end)
        keys = load_rows(k, batch, key_row, kv_head, wanted, head_size, BLOCK_D)
        values = load_rows(v, batch, key_row, kv_head, wanted, head_size, BLOCK_D)
        scores, grad_weights = (
            tl.dot(queries, tl.trans(keys)),
            tl.dot(grad_result, tl.trans(values)),
        )
        logits, slope = logits_of(scores, scale, softcap)
        grad_logits = tl.exp2(logits - logs[:, None]) * (grad_weights - deltas[:, None]) * slope
        if (tile * BLOCK_N < shared_start) | (tile * BLOCK_N + BLOCK_N > shared_end):
            grad_logits = tl.where(within(key, seen), grad_logits, 0.0)
        total = tl.dot(grad_logits.to(keys.dtype), keys, total)
    store_rows(grad_q, batch, row, head, real, head_size, total * scale)


@Kernel
def grad_kv_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    upstream: Strided,
    statistics: tl.tensor,
    grad_k: Strided,
    grad_v: Strided,
    sequences: Sequences,
    kv_heads: tl.int32,
    ratio: tl.int32,
    head_size: tl.int32,
    scale: tl.float32,
    softcap: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Grid: blocks of keys x KV heads. It leaves out a gradient that is None.

    Keys are the rows of every product, so that no product's result is transposed.
    """
    kv_head, rows = tl.program_id(0) % kv_heads, integer(sequences.key_rows)
    starts, ends = sequences.key_starts, sequences.key_ends
    number = tl.program_id(0) // kv_heads
    s, block, entry_block = find_block(sequences, starts, rows, 1, number, BLOCK_M)
    sequence = sequence_at(sequences, s)
    batch = sequence.batch

    row = entry_block * BLOCK_M + tl.arange(0, BLOCK_M)
    padding = is_padding(sequences, starts, ends, rows, s, row)
    total_k = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    total_v = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    if grad_k is not None:
        store_rows(grad_k, batch, row, kv_head, padding, head_size, total_k)
    if grad_v is not None:
        store_rows(grad_v, batch, row, kv_head, padding, head_size, total_v)
    if block * BLOCK_M >= sequence.keys:
        return

    key = block * BLOCK_M + tl.arange(0, BLOCK_M)
    row, real = sequence.key_start + key, key < sequence.keys
    seen = real & (key >= keys_seen(sequences, sequence, 0)[0])
    keys = load_rows(k, batch, row, kv_head, seen, head_size, BLOCK_D)
    values = load_rows(v, batch, row, kv_head, seen, head_size, BLOCK_D)

    start, shared_end = queries_seeing(sequences, sequence, block * BLOCK_M)
    last_key = tl.minimum(block * BLOCK_M + BLOCK_M, sequence.keys) - 1
    shared_start, end = queries_seeing(sequences, sequence, last_key)
    seeing = queries_seeing(sequences, sequence, key)
    end_tile = tl.cdiv(end, BLOCK_N)
    # From the last tile, so that neighbouring programs read the same queries at the same time.
    for step in tl.range((end_tile - start // BLOCK_N) * ratio, num_stages=STAGES):
        tile, head = end_tile - 1 - step // ratio, kv_head * ratio + step % ratio
        query = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        query_row, wanted = sequence.query_start + query, (query >= start) & (query < end)
        queries = load_rows(q, batch, query_row, head, wanted, head_size, BLOCK_D)
        grad_result = load_rows(upstream, batch, query_row, head, wanted, head_size, BLOCK_D)
        at = _statistics_at(
            statistics, sequences, sequence, s, tile * BLOCK_N, head, kv_heads * ratio
        )
        at = tl.multiple_of(at, 16) + tl.arange(0, BLOCK_N)

        logits, slope = logits_of(tl.dot(keys, tl.trans(queries)), scale, softcap)
        weights = tl.exp2(logits - tl.load(at)[None, :])
        if (tile * BLOCK_N < shared_start) | (tile * BLOCK_N + BLOCK_N > shared_end):
            weights = tl.where(within(query, seeing), weights, 0.0)
        if grad_k is not None:
            # Beginning the product at the statistic saves the registers that would hold it.
            offsets = tl.broadcast_to(tl.load(at + QUERIES_A_RECORD)[None, :], weights.shape)
            grad_logits = weights * tl.dot(values, tl.trans(grad_result), offsets) * slope
            total_k = tl.dot(grad_logits.to(keys.dtype), queries, total_k)
        if grad_v is not None:
            total_v = tl.dot(weights.to(keys.dtype), grad_result, total_v)

    key = afresh(block) * BLOCK_M + tl.arange(0, BLOCK_M)
    row, real = sequence.key_start + key, key < sequence.keys
    if grad_k is not None:
        store_rows(grad_k, batch, row, kv_head, real, head_size, total_k * scale)
    if grad_v is not None:
        store_rows(grad_v, batch, row, kv_head, real, head_size, total_v)


@Kernel
def grad_sinks_kernel(
    sinks: tl.tensor, statistics: tl.tensor, grad_sinks: tl.tensor, records: tl.int32
) -> None:
    """Grid: heads. A sink is a key whose value is zero."""
    head, heads = tl.program_id(0), tl.num_programs(0)
    sink = tl.load(sinks + head).to(tl.float32) * LOG2E
    total = tl.zeros((_RECORDS_SUMMED, QUERIES_A_RECORD), tl.float32)
    for first in range(0, records, _RECORDS_SUMMED):
        record = first + tl.arange(0, _RECORDS_SUMMED)[:, None].to(tl.int64)
        at = statistics + (record * heads + head) * 2 * QUERIES_A_RECORD
        at += tl.arange(0, QUERIES_A_RECORD)[None, :]
        offsets = tl.load(at + QUERIES_A_RECORD, record < records, 0.0)
        shares = tl.exp2(sink - tl.load(at, record < records, 0.0))
        total += tl.where(offsets != 0, shares * offsets, 0.0)
    tl.store(grad_sinks + head + tl.arange(0, 1), tree_sum(tree_sum(total)[None, :]))


@triton.jit
def _statistics_at(
    statistics: tl.tensor,
    sequences: Sequences,
    sequence: Sequence,
    s: tl.tensor,
    query: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
) -> tl.tensor:
    rows_before = sequence.batch.to(tl.int64) * integer(sequences.query_rows) + sequence.query_start
    record = rows_before // QUERIES_A_RECORD + s + query // QUERIES_A_RECORD
    return statistics + ((record * heads + head) * 2 * QUERIES_A_RECORD + query % QUERIES_A_RECORD)
