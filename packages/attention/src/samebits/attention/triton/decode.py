"""The forward kernels for sequences with few queries: a program a segment, and then the fold.

Partial results pass through a workspace of slots, each with all the heads of one query. Slots are
dealt out on the device by the real lengths, so a wide block table costs nothing. If they run short,
a query's first slot takes several segments, which its program folds as prefill does.
"""

import triton
import triton.language as tl

from samebits.attention.triton.rows import (
    Pages,
    Strided,
    divided,
    load_rows,
    store_rows,
)
from samebits.attention.triton.sequences import (
    Indices,
    Sequence,
    Sequences,
    filled_rows,
    integer,
    keys_seen,
    read_index,
    sequence_at,
)
from samebits.attention.triton.softmax import LOWEST, SEGMENT, Keys, attend, empty, finish, fold
from samebits.core.numerics.triton import INF
from samebits.core.triton import Kernel

SEQUENCES_A_LAUNCH = tl.constexpr(256)
_LOADED_TOGETHER = tl.constexpr(16)  # slots of the fold, which would else wait for each in turn


@Kernel
def decode_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    slot_values: tl.tensor,
    slot_statistics: tl.tensor,
    slot_table: tl.tensor,
    slots: tl.int32,
    sequences: Sequences,
    first_sequence: tl.int32,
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
    """Grid: any size. The programs take turns at slots x KV heads x blocks of their query heads.

    The first also writes `slot_table`: each sequence's first slot, and its slots for each query.
    """
    each = tl.arange(0, SEQUENCES_A_LAUNCH)
    counts, most_parts, parts_of_each = _deal_slots(
        sequences, dropped_keys, first_sequence + each, most_decoded, slots
    )
    ends = tl.cumsum(counts, 0)
    if tl.program_id(0) == 0:
        tl.store(slot_table + 2 * each, ends - counts)
        tl.store(slot_table + 2 * each + 1, parts_of_each)

    head_blocks = tl.cdiv(ratio, BLOCK_M)
    items = tl.minimum(tl.max(ends, 0), slots) * kv_heads * head_blocks
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        group, head_block = divided(item, head_blocks)
        slot, kv_head = divided(group, kv_heads)
        # One reduction finds both the sequences before this slot, and their slots.
        before = tl.max(tl.where(ends <= slot, ends * SEQUENCES_A_LAUNCH + each + 1, 0), 0)
        s = first_sequence + before % SEQUENCES_A_LAUNCH
        own_slot = slot - before // SEQUENCES_A_LAUNCH
        sequence = sequence_at(sequences, s)
        dropped, segments, last_segment = _segments_of(sequences, sequence, dropped_keys, s)
        parts = tl.minimum(segments, most_parts)
        query, part = divided(own_slot, parts)

        start, end = keys_seen(sequences, sequence, query)
        segment_start = (last_segment - (parts - 1 - part)) * SEGMENT - dropped
        start = tl.where(part == 0, start, tl.maximum(start, segment_start))
        end = tl.maximum(tl.minimum(end, segment_start + SEGMENT), start)
        keys = Keys(
            k, v, sequence.batch, sequence.key_start, kv_head, head_size, dropped, start, end
        )
        pages = None
        if block_table is not None:
            pages = Pages(block_table + s * table_stride, page_size, pool_pages)

        in_group = head_block * BLOCK_M + tl.arange(0, BLOCK_M)
        head, real = kv_head * ratio + in_group, in_group < ratio
        row = sequence.query_start + query
        queries = load_rows(q, sequence.batch, row, head, real, head_size, BLOCK_D)
        first_tile, end_tile = (start + dropped) // BLOCK_N, tl.cdiv(end + dropped, BLOCK_N)
        total, segment = attend(
            empty(BLOCK_M, BLOCK_D), empty(BLOCK_M, BLOCK_D), queries, keys, pages, first_tile,
            end_tile, (start, end), scale, softcap, BLOCK_N, STAGES,
        )  # fmt: skip
        maximum, weights, values = fold(total, segment)

        at = slot.to(tl.int64) * kv_heads * ratio + head
        tl.store(slot_statistics + 2 * at, maximum, real)
        tl.store(slot_statistics + 2 * at + 1, weights, real)
        tl.store(_values_at(slot_values, at, BLOCK_D), values, real[:, None])


@Kernel
def fold_kernel(
    slot_values: tl.tensor,
    slot_statistics: tl.tensor,
    slot_table: tl.tensor,
    slots: tl.int32,
    result: Strided,
    lse: tl.tensor,
    sinks: tl.tensor,
    sequences: Sequences,
    first_sequence: tl.int32,
    lanes: tl.int32,
    heads: tl.int32,
    head_size: tl.int32,
    BLOCK_D: tl.constexpr,
) -> None:
    """Grid: sequences x lanes x heads. A sequence's lanes take turns at its queries.

    Each program also clears one row of the result if that is padding.
    """
    in_launch, head = divided(tl.program_id(0), heads)
    in_launch, lane = divided(in_launch, lanes)
    head += tl.zeros((1,), tl.int32)
    s, rows = first_sequence + in_launch, integer(sequences.query_rows)
    first_slot, parts = tl.load(slot_table + 2 * in_launch), tl.load(slot_table + 2 * in_launch + 1)
    sequence = sequence_at(sequences, s)
    lse += (sequence.batch.to(tl.int64) * heads + head) * rows

    spare = tl.where(integer(sequences.packed) != 0, s * lanes, 0) + lane
    start, end = filled_rows(sequences, sequences.query_starts, sequences.query_ends, rows, s)
    if (spare < start) | ((spare >= end) & (spare < rows)):
        zeros = tl.zeros((1, BLOCK_D), tl.float32)
        store_rows(result, sequence.batch, spare, head, head < heads, head_size, zeros)
        tl.store(lse + spare, INF)

    for query in range(lane, tl.where(parts > 0, sequence.queries, 0), lanes):
        start = first_slot + query * parts
        end = tl.minimum(start + parts, slots)
        total = empty(1, BLOCK_D)
        for first in range(start, end, _LOADED_TOGETHER):
            loaded = ()
            for step in tl.static_range(_LOADED_TOGETHER):
                at, used = tl.cast(first + step, tl.int64) * heads + head, first + step < end
                loaded += (  # type: ignore[assignment]
                    (
                        tl.load(slot_statistics + 2 * at, used, LOWEST),
                        tl.load(slot_statistics + 2 * at + 1, used, 0.0),
                        tl.load(_values_at(slot_values, at, BLOCK_D), used, 0.0),
                    ),
                )
            for step in tl.static_range(_LOADED_TOGETHER):
                total = fold(total, loaded[step])
        attended, logs = finish(total, sinks, head, result.data.dtype.element_ty)
        row = sequence.query_start + query
        store_rows(result, sequence.batch, row, head, head < heads, head_size, attended)
        tl.store(lse + row, logs)


@triton.jit
def _deal_slots(
    sequences: Sequences,
    dropped_keys: Indices,
    s: tl.tensor,
    most_decoded: tl.tensor,
    slots: tl.tensor,
) -> tl.tuple:
    """Each sequence's slots, the most that any query gets, and those that its own queries get."""
    last = integer(sequences.number) - 1
    sequence = sequence_at(sequences, tl.minimum(s, last))
    segments = _segments_of(sequences, sequence, dropped_keys, tl.minimum(s, last))[1]
    queries = tl.where((s <= last) & (sequence.queries <= most_decoded), sequence.queries, 0)
    most_parts = slots
    if tl.sum(queries.to(tl.int64) * segments, 0) > slots:
        most_parts = tl.maximum(slots // tl.sum(queries, 0), 1)
    parts = tl.where(queries > 0, tl.minimum(segments, most_parts), 0)
    return queries * parts, most_parts, parts


@triton.jit
def _segments_of(
    sequences: Sequences, sequence: Sequence, dropped_keys: Indices, s: tl.tensor
) -> tl.tuple:
    """Key 0's place in its segment, the segments that the queries see (1 or more), and the last."""
    dropped = (read_index(dropped_keys, s, 0) & (SEGMENT - 1)).to(tl.int32)
    first = (keys_seen(sequences, sequence, 0)[0] + dropped) // SEGMENT
    last = (tl.maximum(sequence.keys - 1, 0) + dropped) // SEGMENT
    return dropped, last - first + 1, last


@triton.jit
def _values_at(slot_values: tl.tensor, at: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(slot_values + at * BLOCK_D, 16)[:, None] + tl.arange(0, BLOCK_D)[None, :]
