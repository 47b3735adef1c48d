"""The backward kernels. One program sums each gradient row, in an order that its sequence fixes.

So the queries' and the keys' kernels each compute the weights again, and nothing needs an atomic.
"""

import triton
import triton.language as tl

from samebits.attention.triton.rows import (
    Strided,
    afresh,
    between,
    divided,
    integer,
    load_rows,
    store_rows,
)
from samebits.attention.triton.sequences import (
    Sequence,
    Sequences,
    block_rows,
    clamped,
    clear_padding,
    filled_rows,
    find_block,
    keys_of_block,
    keys_seen,
    sequence_at,
    within,
)
from samebits.attention.triton.softmax import logits_of, row_sums
from samebits.core.numerics.triton import INF, LOG2E, tree_sum
from samebits.core.triton import Kernel, aligned_start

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
    number, kv_head = divided(tl.num_programs(0) - 1 - tl.program_id(0), kv_heads)
    starts, ends, rows = sequences.query_starts, sequences.query_ends, integer(sequences.query_rows)
    s, block, entry_block = find_block(sequences, starts, rows, ratio, number, BLOCK_M)
    sequence = sequence_at(sequences, s)
    batch = sequence.batch

    filled = filled_rows(sequences, starts, ends, rows, s)
    clear_padding(
        grad_q, None, batch, filled, rows, entry_block, kv_head, ratio, head_size, BLOCK_M, BLOCK_D
    )
    if block * BLOCK_M >= sequence.queries * ratio:
        return

    query, head = block_rows(block, kv_head, ratio, BLOCK_M)
    row, real = sequence.query_start + query, query < sequence.queries
    queries = load_rows(q, batch, row, head, real, head_size, BLOCK_D)
    grad_result = load_rows(upstream, batch, row, head, real, head_size, BLOCK_D)
    attended = load_rows(result, batch, row, head, real, head_size, BLOCK_D)
    deltas = row_sums(grad_result.to(tl.float32) * attended.to(tl.float32))
    logs = tl.load(lse + (batch.to(tl.int64) * kv_heads * ratio + head) * rows + row, real, INF)
    at = statistics + _statistic_offset(sequences, sequence, s, query, head, kv_heads * ratio)
    tl.store(at, logs, real)
    tl.store(at + QUERIES_A_RECORD, tl.where(logs == INF, 0.0, deltas * -1.0), real)

    start, end, shared_start, shared_end = keys_of_block(sequences, sequence, block, ratio, BLOCK_M)
    seen = keys_seen(sequences, sequence, query)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for tile in tl.range(start // BLOCK_N, tl.cdiv(end, BLOCK_N), num_stages=STAGES):
        key = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        key_row, wanted = sequence.key_start + key, between(key, start, end)
        keys = load_rows(k, batch, key_row, kv_head, wanted, head_size, BLOCK_D)
        values = load_rows(v, batch, key_row, kv_head, wanted, head_size, BLOCK_D)
        scores, grad_weights = (
            tl.dot(queries, tl.trans(keys)),
            tl.dot(grad_result, tl.trans(values)),
        )
        logits, slope = logits_of(scores, scale, softcap)
        grad_logits = tl.exp2(logits - logs[:, None]) * (grad_weights - deltas[:, None]) * slope
        if (tile * BLOCK_N < shared_start) | (tile * BLOCK_N + BLOCK_N > shared_end):
            visible = within(seen[0] - tile * BLOCK_N, seen[1] - seen[0], BLOCK_N)
            grad_logits = tl.where(visible, grad_logits, 0.0)
        total = tl.dot(grad_logits.to(keys.dtype), keys, total)

    query, head = block_rows(afresh(block), kv_head, afresh(ratio), BLOCK_M)
    row, real = sequence.query_start + query, query < sequence.queries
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
    number, kv_head = divided(tl.program_id(0), kv_heads)
    starts, ends, rows = sequences.key_starts, sequences.key_ends, integer(sequences.key_rows)
    s, block, entry_block = find_block(sequences, starts, rows, 1, number, BLOCK_M)
    sequence = sequence_at(sequences, s)
    batch = sequence.batch

    filled = filled_rows(sequences, starts, ends, rows, s)
    if grad_k is not None:
        clear_padding(
            grad_k, None, batch, filled, rows, entry_block, kv_head, 1, head_size, BLOCK_M, BLOCK_D
        )
    if grad_v is not None:
        clear_padding(
            grad_v, None, batch, filled, rows, entry_block, kv_head, 1, head_size, BLOCK_M, BLOCK_D
        )
    if block * BLOCK_M >= sequence.keys:
        return

    key = block * BLOCK_M + tl.arange(0, BLOCK_M)
    row, real = sequence.key_start + key, key < sequence.keys
    seen = real & (key >= keys_seen(sequences, sequence, 0)[0])
    keys = load_rows(k, batch, row, kv_head, seen, head_size, BLOCK_D)
    values = load_rows(v, batch, row, kv_head, seen, head_size, BLOCK_D)

    # The query that sits at the block's first key.
    own = block * BLOCK_M - sequence.keys + sequence.queries
    causal, window = integer(sequences.causal) != 0, integer(sequences.window)
    start = tl.where(causal, clamped(own, 0, sequence.queries), 0)
    end = tl.where(
        causal, clamped(own + BLOCK_M - 1 + window, 0, sequence.queries), sequence.queries
    )
    end_tile = tl.cdiv(end, BLOCK_N)
    total_k = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    total_v = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    # From the last tile, so that neighbouring programs read the same queries at the same time.
    for step in tl.range((end_tile - start // BLOCK_N) * ratio, num_stages=STAGES):
        tiles_done, in_group = divided(step, ratio)
        tile, head = end_tile - 1 - tiles_done, kv_head * ratio + in_group
        query = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        query_row, wanted = sequence.query_start + query, between(query, start, end)
        queries = load_rows(q, batch, query_row, head, wanted, head_size, BLOCK_D)
        grad_result = load_rows(upstream, batch, query_row, head, wanted, head_size, BLOCK_D)
        offset = _statistic_offset(sequences, sequence, s, tile * BLOCK_N, head, kv_heads * ratio)
        at = aligned_start(statistics, offset, True) + tl.arange(0, BLOCK_N)

        logits, slope = logits_of(tl.dot(keys, tl.trans(queries)), scale, softcap)
        weights = tl.exp2(logits - tl.load(at)[None, :])
        diagonal = own - tile * BLOCK_N
        if causal & ((diagonal + BLOCK_M > 1) | (diagonal + window < BLOCK_N)):
            visible = within(diagonal + tl.arange(0, BLOCK_M), window, BLOCK_N)
            weights = tl.where(visible, weights, 0.0)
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
def _statistic_offset(
    sequences: Sequences,
    sequence: Sequence,
    s: tl.tensor,
    query: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
) -> tl.tensor:
    rows_before = sequence.batch.to(tl.int64) * integer(sequences.query_rows) + sequence.query_start
    record = rows_before // QUERIES_A_RECORD + s + query // QUERIES_A_RECORD
    return (record * heads + head) * 2 * QUERIES_A_RECORD + query % QUERIES_A_RECORD
