"""The forward kernels for sequences with few queries: segments apart, and then their fold.

Partial results pass through a workspace of slots, each with all the heads of one query. Slots are
dealt out on the device by the real lengths, so a wide block table costs nothing. If they run short,
a query's first slot takes several segments, which its program folds as prefill does.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.attention.triton.rows import (
    Pages,
    Strided,
    afresh,
    divided,
    integer,
    load_rows,
    pages_of,
    store_rows,
)
from samebits.attention.triton.sequences import (
    Indices,
    Sequence,
    Sequences,
    filled_rows,
    keys_seen,
    read_index,
    sequence_at,
)
from samebits.attention.triton.softmax import LOWEST, SEGMENT, Keys, attend, empty, finish, fold
from samebits.core.availability import interpreting
from samebits.core.numerics.triton import INF
from samebits.core.triton import Kernel

SEQUENCES_A_LAUNCH = tl.constexpr(256)
# The fold loads these slots before it waits for any. The interpreter pays for the unused ones.
_LOADED_TOGETHER = tl.constexpr(2 if interpreting() else 16)


class Workspace(NamedTuple):
    """Partial results, a row for each head of each slot. A few spare rows a program follow."""

    maxima: Any
    weights: Any
    outputs: Any
    table: Any  # [SEQUENCES_A_LAUNCH, 2]


@Kernel
def decode_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    workspace: Workspace,
    slots: tl.int32,
    sequences: Sequences,
    first_sequence: tl.int32,
    dropped_keys: Indices,
    block_table: Pages,
    kv_heads: tl.int32,
    ratio: tl.int32,
    head_size: tl.int32,
    scale: tl.float32,
    softcap: tl.tensor,
    most_decoded: tl.int32,
    OVERLAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Grid: any size. The programs take turns at slots x KV heads x blocks of their query heads.

    The first also writes the table: each sequence's first slot, and its slots for each query.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    each = tl.arange(0, SEQUENCES_A_LAUNCH)
    counts, most_parts, parts_of_each = _deal_slots(
        sequences, dropped_keys, first_sequence + each, most_decoded, slots
    )
    ends = tl.cumsum(counts, 0)
    if tl.program_id(0) == 0:
        tl.store(workspace.table + 2 * each, ends - counts)
        tl.store(workspace.table + 2 * each + 1, parts_of_each)

    head_blocks = tl.cdiv(ratio, BLOCK_M)
    items = tl.minimum(tl.max(ends, 0), slots) * kv_heads * head_blocks
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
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
        pages = None
        if block_table is not None:
            pages = pages_of(block_table, s)
        first_head = kv_head * ratio + head_block * BLOCK_M
        heads = tl.minimum(ratio - head_block * BLOCK_M, BLOCK_M)
        own = slot * kv_heads * ratio + first_head
        spare = slots * kv_heads * ratio + tl.program_id(0) * tl.minimum(ratio, BLOCK_M)

        stop = last_segment + 1 - (parts - 1 - part)
        first = tl.where(part == 0, last_segment + 1 - segments, stop - 1)
        for segment in tl.range(first, stop, disable_licm=True):
            low = tl.maximum(segment * SEGMENT - dropped, start)
            high = tl.maximum(tl.minimum(segment * SEGMENT - dropped + SEGMENT, end), low)
            keys = Keys(
                k, v, sequence.batch, sequence.key_start, kv_head, head_size, head_size, dropped,
                low, high,
            )  # fmt: skip
            row, each_head = sequence.query_start + query, tl.arange(0, BLOCK_M)
            real = each_head < afresh(heads)
            head = afresh(first_head) + each_head
            queries = load_rows(q, sequence.batch, row, head, real, head_size, BLOCK_D)
            first_tile, end_tile = (low + dropped) // BLOCK_N, tl.cdiv(high + dropped, BLOCK_N)
            nothing = empty(BLOCK_M, BLOCK_D)
            partial = attend(
                nothing, nothing, queries, keys, pages, first_tile, end_tile, (low, high), scale,
                softcap, BLOCK_N, STAGES,
            )[1]  # fmt: skip
            at = afresh(tl.where(segment == first, own, spare))
            _store(workspace, at + each_head, each_head < afresh(heads), partial)
            if segment != first:
                _fold_into(workspace, own, spare, heads, BLOCK_D)


@Kernel
def fold_kernel(
    workspace: Workspace,
    slots: tl.int32,
    result: Strided,
    lse: tl.tensor,
    sinks: tl.tensor,
    sequences: Sequences,
    first_sequence: tl.int32,
    lanes: tl.int32,
    heads: tl.int32,
    head_size: tl.int32,
    OVERLAP: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Grid: sequences x lanes x heads. A sequence's lanes take turns at its queries.

    Each program also clears one row of the result if that is padding.
    """
    in_launch, head = divided(tl.program_id(0), heads)
    in_launch, lane = divided(in_launch, lanes)
    head += tl.zeros((1,), tl.int32)
    s, rows = first_sequence + in_launch, integer(sequences.query_rows)
    sequence = sequence_at(sequences, s)
    lse += (sequence.batch.to(tl.int64) * heads + head) * rows

    spare = tl.where(integer(sequences.packed) != 0, s * lanes, 0) + lane
    start, end = filled_rows(sequences, sequences.query_starts, sequences.query_ends, rows, s)
    if (spare < start) | ((spare >= end) & (spare < rows)):
        zeros = tl.zeros((1, BLOCK_D), tl.float32)
        store_rows(result, sequence.batch, spare, head, head < heads, head_size, zeros)
        tl.store(lse + spare, INF)

    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    entry = workspace.table + 2 * in_launch
    first_slot, parts = tl.load(entry), tl.load(entry + 1)
    for query in range(lane, tl.where(parts > 0, sequence.queries, 0), lanes):
        start = first_slot + query * parts
        end = tl.minimum(start + parts, slots)
        total = empty(1, BLOCK_D)
        for first in range(start, end, _LOADED_TOGETHER):
            loaded = ()
            for step in tl.static_range(_LOADED_TOGETHER):
                at, used = (first + step) * heads + head, first + step < end
                loaded += (_load(workspace, at, used & (head < heads), BLOCK_D),)  # type: ignore[assignment]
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
def _fold_into(
    workspace: Workspace,
    total: tl.tensor,
    segment: tl.tensor,
    rows: tl.tensor,
    BLOCK_D: tl.constexpr,
) -> None:
    """Folds rows that this program has stored. Registers have no room for a second partial."""
    tl.debug_barrier()
    for first in range(0, rows, 4):
        row = first + tl.arange(0, 4)
        old = _load(workspace, total + row, row < rows, BLOCK_D)
        folded = fold(old, _load(workspace, segment + row, row < rows, BLOCK_D))
        tl.debug_barrier()  # several warps read each maximum
        _store(workspace, total + row, row < rows, folded)


@triton.jit
def _load(workspace: Workspace, row: tl.tensor, real: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tuple:
    return (
        tl.load(workspace.maxima + row, real, LOWEST),
        tl.load(workspace.weights + row, real, 0.0),
        tl.load(_outputs_at(workspace, row, BLOCK_D), real[:, None], 0.0),
    )


@triton.jit
def _store(workspace: Workspace, row: tl.tensor, real: tl.tensor, partial: tl.tuple) -> None:
    tl.store(workspace.maxima + row, partial[0], real)
    tl.store(workspace.weights + row, partial[1], real)
    tl.store(_outputs_at(workspace, row, partial[2].shape[1]), partial[2], real[:, None])


@triton.jit
def _outputs_at(workspace: Workspace, row: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tensor:
    return workspace.outputs + row.to(tl.int64)[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
