"""Forward splits each row among programs, and a second kernel merges their partial sums."""

from typing import Any

import torch
import triton
import triton.language as tl

from samebits.core.cuda import multiprocessors
from samebits.core.layout import as_rows
from samebits.core.numerics.triton import INF, LOG2E, divide
from samebits.core.triton import (
    Kernel,
    RowsArgument,
    aligned_start,
    load_or,
    row_and_tile,
    row_start,
    rows_argument,
    whole_vectors,
)
from samebits.logprob import contract
from samebits.logprob.calls import Score, Scores
from samebits.logprob.triton.elements import STATE_WIDTH, load_capped, log_probability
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
from samebits.logprob.triton.summary import (
    BINS,
    NO_BIN,
    add_to_bins,
    group_sums,
    merge_bins,
)

SUM_WARPS = 4  # a thread takes one group at a time
ROW_TILE = 4096
MAX_SPLITS = tl.constexpr(32)

_GROUP, _LANES = tl.constexpr(contract.GROUP), tl.constexpr(contract.LANES)


def split_count(rows: int, vocab_size: int, device_index: int) -> int:
    """Programs a row: enough to fill the GPU, while each has a tile to do."""
    tiles = triton.cdiv(vocab_size, 32 * SUM_WARPS * contract.GROUP)
    return min(triton.cdiv(8 * multiprocessors(device_index), rows), tiles, MAX_SPLITS.value)


def cap_arguments(call: Score) -> dict[str, Any]:
    return {"cap": call.softcap or 0.0, "CAPPED": call.softcap is not None}


def sum_parts(
    call: Score, count: int, source: dict[str, Any], rows: dict[str, Any], aligned: bool
) -> dict[str, Any]:
    """Sums the groups of `count` rows. Returns the arguments that say where the parts are."""
    splits = split_count(count, source["vocab_size"], call.logits.get_device())
    words = call.logits.new_empty((count * max(splits, 1), PART_WORDS.value), dtype=torch.int64)
    parts = {"parts": words, "splits": splits}
    if splits:
        shape = {"GROUPS": 32 * SUM_WARPS, "num_warps": SUM_WARPS}
        _sum_parts((count * splits,), **source, **rows, **parts, ALIGNED=aligned, **shape)
    return parts


def score(call: Score, out: Scores) -> None:
    if call.logits.numel() == 0:
        return
    logits = as_rows(call.logits)
    aligned = logits.aligned and call.vocab_size * call.logits.itemsize % 16 == 0
    source = {"logits": rows_argument(logits), "vocab_size": call.vocab_size, **cap_arguments(call)}
    rows = row_arguments(call)
    parts = sum_parts(call, logits.rows, source, rows, aligned)
    _merge_splits((logits.rows,), **source, **rows, **parts, **out._asdict(), num_warps=1)
    if call.targets is None:
        _log_softmax(
            (logits.rows * triton.cdiv(logits.width, ROW_TILE),),
            **source,
            width=logits.width,
            state=out.state,
            logprob=out.logprob,
            ALIGNED=aligned,
            TILE=ROW_TILE,
            num_warps=8,
        )


@Kernel
def _sum_parts(
    logits: RowsArgument,
    vocab_size: tl.int32,
    cap: tl.float32,
    targets: tl.tensor,
    per_row: tl.int64,
    ignore_index: tl.int64,
    mask: tl.tensor,
    temperatures: tl.tensor,
    temperature: tl.float32,
    parts: tl.tensor,
    splits: tl.int32,
    CAPPED: tl.constexpr,
    STATS: tl.constexpr,
    ALIGNED: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Grid: rows x splits. A program sums every `splits`-th tile of its row, and stores one part.

    A tile is GROUPS groups of 32 logits. Each thread has one group, and its own running bins.
    """
    row, split = row_and_tile(splits)
    start = row_start(logits, row, ALIGNED)
    end = whole_vectors(vocab_size, logits.data, ALIGNED)
    active, _ = row_status(row, targets, per_row, ignore_index, mask, vocab_size)
    scale = divide(LOG2E, load_or(temperatures, row, temperature))

    max_logit = tl.full((GROUPS,), -INF, tl.float32)
    max_exponent = tl.full((GROUPS,), NO_BIN, tl.int64)
    exp_bins = tl.zeros((GROUPS, BINS), tl.int64)
    weighted_bins, squared_bins = exp_bins, exp_bins
    for tile in range(split, tl.where(active, tl.cdiv(end, GROUPS * _GROUP), 0), splits):
        group = tile * GROUPS + tl.arange(0, GROUPS)
        first = group[:, None] * _GROUP + tl.arange(0, _LANES)[None, :]
        chunks = ()
        for step in tl.static_range(_GROUP // _LANES):
            column = first + step * _LANES
            chunks += (load_capped(start + column, column < end, cap, CAPPED),)  # type: ignore[assignment]
        group_max, exponent, sums = group_sums(chunks, scale)
        exp_bins = add_to_bins(exp_bins, max_exponent >> 4, exponent >> 4, sums[0])
        if STATS:
            weighted_bins = add_to_bins(weighted_bins, max_exponent >> 4, exponent >> 4, sums[1])
            squared_bins = add_to_bins(squared_bins, max_exponent >> 3, exponent >> 3, sums[2])
        max_logit = tl.maximum(max_logit, group_max)
        max_exponent = tl.maximum(max_exponent, exponent)

    part = parts + tl.program_id(0).to(tl.int64) * PART_WORDS
    slot = tl.arange(0, BINS)
    tl.store(part + LARGEST, tl.max(max_logit).to(tl.int32, bitcast=True))
    tl.store(part + slot, merge_bins(exp_bins, max_exponent >> 4))
    if STATS:
        tl.store(part + BINS + slot, merge_bins(weighted_bins, max_exponent >> 4))
        tl.store(part + 2 * BINS + slot, merge_bins(squared_bins, max_exponent >> 3))


@Kernel
def _merge_splits(
    logits: RowsArgument,
    vocab_size: tl.int32,
    cap: tl.float32,
    targets: tl.tensor,
    per_row: tl.int64,
    ignore_index: tl.int64,
    mask: tl.tensor,
    temperatures: tl.tensor,
    temperature: tl.float32,
    parts: tl.tensor,
    splits: tl.int32,
    logprob: tl.tensor,
    entropy: tl.tensor,
    logsumexp: tl.tensor,
    sum_p_squared: tl.tensor,
    state: tl.tensor,
    CAPPED: tl.constexpr,
    STATS: tl.constexpr,
) -> None:
    """Grid: one program a row. It merges the parts, and stores the row's outputs and state."""
    row = tl.program_id(0).to(tl.int64)
    active, invalid = row_status(row, targets, per_row, ignore_index, mask, vocab_size)
    temperature = load_or(temperatures, row, temperature)
    invalid |= ~in_range(temperature)
    split, scale = tl.arange(0, MAX_SPLITS), divide(LOG2E, temperature)
    parts += (row * splits + split) * PART_WORDS
    merged = merge_parts(load_parts(parts, split < splits, scale, STATS))
    finite, max_logit, log_sum, inverse_temperature = write_state(
        row,
        merged,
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

    if targets is not None:
        start = row_start(logits, row, False)
        for first in range(0, per_row, TARGET_TILE):
            k = first + tl.arange(0, TARGET_TILE)
            target = tl.load(targets + row * per_row + k, mask=k < per_row).to(tl.int64)
            scored = active & (k < per_row) & (target != ignore_index)
            z = load_capped(start + target, scored & finite, cap, CAPPED)
            value = log_probability(z, max_logit, log_sum, inverse_temperature)
            tl.store(logprob + row * per_row + k, tl.where(scored, value, 0.0), mask=k < per_row)


@Kernel
def _log_softmax(
    logits: RowsArgument,
    vocab_size: tl.int32,
    cap: tl.float32,
    width: tl.int32,
    state: tl.tensor,
    logprob: tl.tensor,
    CAPPED: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Grid: rows x tiles. A program stores one tile of log-probs, using the row's state."""
    row, tile = row_and_tile(tl.cdiv(width, TILE))
    column = tile * TILE + tl.arange(0, TILE)
    state += row * STATE_WIDTH
    inverse_temperature = tl.load(state + 2)
    active = inverse_temperature != 0
    inside = active & (column < whole_vectors(vocab_size, logits.data, ALIGNED))
    z = load_capped(row_start(logits, row, ALIGNED) + column, inside, cap, CAPPED)
    value = log_probability(z, tl.load(state), tl.load(state + 1), inverse_temperature)
    destination = aligned_start(logprob, row * width, ALIGNED) + column
    in_row = column < whole_vectors(width, logits.data, ALIGNED)
    tl.store(destination, tl.where(active, value, 0.0), mask=in_row)
