"""Vocabulary shards: each reduces a row to a message, and merging those gives the row's outputs.

reference/shards.py explains a shard's head and tail, and message.py has the layout.
"""

import triton
import triton.language as tl

from samebits.core.layout import as_rows
from samebits.core.numerics.triton import INF, LOG2E, divide
from samebits.core.triton import Kernel, RowsArgument, load_or, row_start, rows_argument
from samebits.logprob import contract, message
from samebits.logprob.calls import Message, Score, Scores, shard_span
from samebits.logprob.triton.elements import load_capped, log_probability
from samebits.logprob.triton.forward import MAX_SPLITS, cap_arguments, sum_parts
from samebits.logprob.triton.rows import (
    LARGEST,
    PART_WORDS,
    TARGET_TILE,
    in_range,
    load_parts,
    merge_parts,
    row_arguments,
    row_status,
    write_state,
)
from samebits.logprob.triton.summary import BINS, add_to_bins, group_sums

_GROUP, _LANES = tl.constexpr(contract.GROUP), tl.constexpr(contract.LANES)
_START, _STOP = tl.constexpr(message.START), tl.constexpr(message.STOP)
_EDGES, _PICKED = tl.constexpr(message.EDGES), tl.constexpr(message.PICKED)


def summarize(call: Score, out: Message) -> None:
    rows, span = call.logits.shape[:-1].numel(), shard_span(call)
    if rows == 0:
        return
    logits = as_rows(call.logits if span.width else call.logits.new_empty((rows, 1)))
    whole = span.width - span.head - span.tail
    body = as_rows(logits.tensor[..., span.head : span.head + whole]) if whole else logits
    cap, options = cap_arguments(call), row_arguments(call)
    source = {"logits": rows_argument(body), "vocab_size": whole, **cap}
    _write_messages(
        (rows,),
        logits=rows_argument(logits),
        **span._asdict(),
        **cap,
        **options,
        **sum_parts(call, rows, source, options, body.aligned),
        messages=out.message,
        num_warps=1,
    )


def merge(call: Score, out: Scores) -> None:
    assert call.messages is not None
    if call.messages.numel() == 0:
        return
    _merge_messages(
        (call.logits.shape[:-1].numel(),),
        messages=call.messages,
        shards=len(call.messages),
        vocab_size=call.vocab_size,
        **row_arguments(call),
        **out._asdict(),
        SHARDS=max(triton.next_power_of_2(len(call.messages)), 8),
        num_warps=1,
        maxnreg=128,  # otherwise ptxas spills to stay at 64 registers
    )


@triton.jit
def _edges(words: tl.tensor) -> tl.tensor:
    return (words + _EDGES).to(tl.pointer_type(tl.float32))


@Kernel
def _write_messages(
    logits: RowsArgument,
    start: tl.int32,
    stop: tl.int32,
    cap: tl.float32,
    targets: tl.tensor,
    per_row: tl.int64,
    ignore_index: tl.int64,
    mask: tl.tensor,
    temperatures: tl.tensor,
    temperature: tl.float32,
    parts: tl.tensor,
    splits: tl.int32,
    messages: tl.tensor,
    CAPPED: tl.constexpr,
    STATS: tl.constexpr,
) -> None:
    """Grid: one program a row. It fills in the row's message, which starts as zeros.

    That is the merged parts, the logits of the shard's head and tail, and those of the targets.
    """
    row = tl.program_id(0).to(tl.int64)
    words = messages + row * (_PICKED + per_row)
    temperature = load_or(temperatures, row, temperature)
    active, _ = row_status(row, targets, per_row, ignore_index, mask, stop)
    active &= in_range(temperature)

    split = tl.arange(0, MAX_SPLITS)
    parts += (row * splits + split) * PART_WORDS
    scale = divide(LOG2E, temperature)
    merged = merge_parts(load_parts(parts, active & (split < splits), scale, STATS))
    for ring in tl.static_range(3):
        bins = tl.where(tl.abs(merged[0]) < INF, merged[1 + ring], 0)
        tl.store(words + ring * BINS + tl.arange(0, BINS), bins)
    tl.store(words + LARGEST, merged[0].to(tl.int32, bitcast=True))
    tl.store(words + _START, start)
    tl.store(words + _STOP, stop)

    token_zero = row_start(logits, row, False) - start
    at = tl.arange(0, 2 * _GROUP)
    in_head = at < _GROUP
    first = tl.where(in_head, start, stop) // _GROUP * _GROUP
    ids = first + at % _GROUP
    in_shard = active & (ids >= start) & (ids < stop) & (in_head == (first < start))
    edges = _edges(words) + at
    tl.store(edges, load_capped(token_zero + ids, in_shard, cap, CAPPED), mask=in_shard)

    for first_k in range(0, per_row, TARGET_TILE):
        k = first_k + tl.arange(0, TARGET_TILE)
        target = tl.load(targets + row * per_row + k, mask=k < per_row, other=-1).to(tl.int64)
        has_target = active & (target != ignore_index) & (target >= start) & (target < stop)
        z = load_capped(token_zero + target, has_target, cap, CAPPED)
        tl.store(words + _PICKED + k, z.to(tl.int32, bitcast=True), mask=has_target)


@triton.jit
def _split_groups(
    first_words: tl.tensor,
    stride: tl.tensor,
    shards: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
) -> tl.tuple:
    """Each shard's tail, completed by the heads of the shards after it, as four chunks of 8."""
    shard = tl.arange(0, starts.shape[0])[:, None]
    first, stops = stops[:, None] // _GROUP * _GROUP, stops[:, None]
    has_tail = (starts[:, None] <= first) & (first < stops)
    chunks = ()
    for step in tl.static_range(_GROUP // _LANES):
        at = step * _LANES + tl.arange(0, _LANES)[None, :]
        ids = first + at
        owner = shard + tl.zeros_like(ids)
        for other in range(shards):
            beyond = ids >= tl.load(first_words + other * stride + _STOP)
            owner += ((other >= shard) & beyond).to(tl.int32)
        edge = _edges(first_words + owner * stride) + tl.where(owner == shard, _GROUP, 0) + at
        chunks += (tl.load(edge, mask=has_tail & (owner < shards), other=-INF),)  # type: ignore[assignment]
    return chunks


@Kernel
def _merge_messages(
    messages: tl.tensor,
    shards: tl.int32,
    vocab_size: tl.int32,
    targets: tl.tensor,
    per_row: tl.int64,
    ignore_index: tl.int64,
    mask: tl.tensor,
    temperatures: tl.tensor,
    temperature: tl.float32,
    logprob: tl.tensor,
    entropy: tl.tensor,
    logsumexp: tl.tensor,
    sum_p_squared: tl.tensor,
    state: tl.tensor,
    STATS: tl.constexpr,
    SHARDS: tl.constexpr,
) -> None:
    """Grid: one program a row. It stores the row's outputs and state.

    It adds every shard's sums, and the groups that the shards' boundaries split.
    """
    row = tl.program_id(0).to(tl.int64)
    first_words = messages + row * (_PICKED + per_row)
    stride = tl.num_programs(0) * (_PICKED + per_row)
    shard = tl.arange(0, SHARDS)
    words, present = first_words + shard * stride, shard < shards
    starts = tl.load(words + _START, mask=present, other=0).to(tl.int32)
    stops = tl.load(words + _STOP, mask=present, other=0).to(tl.int32)
    expected_starts = tl.load(words - stride + _STOP, mask=present & (shard > 0), other=0)
    end = tl.load(first_words + (shards - 1) * stride + _STOP)

    temperature = load_or(temperatures, row, temperature)
    active, invalid = row_status(row, targets, per_row, ignore_index, mask, end)
    invalid |= ~in_range(temperature) | ((vocab_size != 0) & (vocab_size != end))
    invalid |= tl.max((starts != expected_starts).to(tl.int32)) > 0

    scale = divide(LOG2E, temperature)
    max_logit, max_exponent, exp_bins, weighted_bins, squared_bins = load_parts(
        words, present, scale, STATS
    )
    split_groups = _split_groups(first_words, stride, shards, starts, stops)
    split_max, exponent, sums = group_sums(split_groups, scale)
    parts = (
        tl.maximum(max_logit, split_max),
        tl.maximum(max_exponent, exponent),
        add_to_bins(exp_bins, max_exponent >> 4, exponent >> 4, sums[0]),
        add_to_bins(weighted_bins, max_exponent >> 4, exponent >> 4, sums[1]),
        add_to_bins(squared_bins, max_exponent >> 3, exponent >> 3, sums[2]),
    )
    finite, row_max, log_sum, inverse_temperature = write_state(
        row,
        merge_parts(parts),
        scale,
        temperature,
        active,
        invalid,
        entropy,
        logsumexp,
        sum_p_squared,
        state,
        STATS,
    )

    for first_k in range(0, per_row, TARGET_TILE):
        k = first_k + tl.arange(0, TARGET_TILE)
        target = tl.load(targets + row * per_row + k, mask=k < per_row).to(tl.int64)
        scored = active & (k < per_row) & (target != ignore_index)
        in_shard = (scored & finite)[None, :] & (target[None, :] >= starts[:, None])
        in_shard &= target[None, :] < stops[:, None]
        by_shard = tl.load(words[:, None] + _PICKED + k[None, :], mask=in_shard, other=0)
        bits = tl.sum(by_shard, axis=0)
        z = bits.to(tl.int32).to(tl.float32, bitcast=True)
        value = log_probability(z, row_max, log_sum, inverse_temperature)
        tl.store(logprob + row * per_row + k, tl.where(scored, value, 0.0), mask=k < per_row)
