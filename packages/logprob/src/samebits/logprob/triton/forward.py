"""Forward: programs sum parts of rows, and one program a row merges them and scores its targets."""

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
    is_usable,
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
    group_terms,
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
    _finish_rows((logits.rows,), **source, **rows, **parts, **out._asdict(), num_warps=1)
    if call.targets is None:
        _write_rows(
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
    """Grid: rows x splits. A program sums every `splits`-th tile of its row into one part."""
    row, split = row_and_tile(splits)
    start = row_start(logits, row, ALIGNED)
    end = whole_vectors(vocab_size, logits.data, ALIGNED)
    live, _ = row_status(row, targets, per_row, ignore_index, mask, vocab_size)
    scale = divide(LOG2E, load_or(temperatures, row, temperature))

    largest = tl.full((GROUPS,), -INF, tl.float32)
    highest = tl.full((GROUPS,), NO_BIN, tl.int64)  # exponent
    masses = tl.zeros((GROUPS, BINS), tl.int64)
    moments, squares = masses, masses
    for tile in range(split, tl.where(live, tl.cdiv(end, GROUPS * _GROUP), 0), splits):
        group = tile * GROUPS + tl.arange(0, GROUPS)
        first = group[:, None] * _GROUP + tl.arange(0, _LANES)[None, :]
        quarters = ()
        for step in tl.static_range(_GROUP // _LANES):
            column = first + step * _LANES
            quarters += (load_capped(start + column, column < end, cap, CAPPED),)  # type: ignore[assignment]
        group_largest, exponent, sums = group_terms(quarters, scale)
        masses = add_to_bins(masses, highest >> 4, exponent >> 4, sums[0])
        if STATS:
            moments = add_to_bins(moments, highest >> 4, exponent >> 4, sums[1])
            squares = add_to_bins(squares, highest >> 3, exponent >> 3, sums[2])
        largest, highest = tl.maximum(largest, group_largest), tl.maximum(highest, exponent)

    part = parts + tl.program_id(0).to(tl.int64) * PART_WORDS
    slot = tl.arange(0, BINS)
    tl.store(part + LARGEST, tl.max(largest).to(tl.int32, bitcast=True))
    tl.store(part + slot, merge_bins(masses, highest >> 4))
    if STATS:
        tl.store(part + BINS + slot, merge_bins(moments, highest >> 4))
        tl.store(part + 2 * BINS + slot, merge_bins(squares, highest >> 3))


@Kernel
def _finish_rows(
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
    """Grid: rows. A program writes its row's state, statistics and targets' log-probs."""
    row = tl.program_id(0).to(tl.int64)
    live, bad = row_status(row, targets, per_row, ignore_index, mask, vocab_size)
    temperature = load_or(temperatures, row, temperature)
    bad |= ~is_usable(temperature)
    split, scale = tl.arange(0, MAX_SPLITS), divide(LOG2E, temperature)
    parts += (row * splits + split) * PART_WORDS
    merged = merge_parts(load_parts(parts, split < splits, scale, STATS))
    usable, largest, log_sum, inverse_temperature = write_state(
        row, merged, scale, temperature, live, bad, entropy, logsumexp, sum_p_squared, state, STATS
    )

    if targets is not None:
        start = row_start(logits, row, False)
        for first in range(0, per_row, TARGET_TILE):
            k = first + tl.arange(0, TARGET_TILE)
            target = tl.load(targets + row * per_row + k, mask=k < per_row).to(tl.int64)
            scored = live & (k < per_row) & (target != ignore_index)
            z = load_capped(start + target, scored & usable, cap, CAPPED)
            value = log_probability(z, largest, log_sum, inverse_temperature)
            tl.store(logprob + row * per_row + k, tl.where(scored, value, 0.0), mask=k < per_row)


@Kernel
def _write_rows(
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
    """Grid: rows x tiles. A program writes one tile of log_softmax."""
    row, tile = row_and_tile(tl.cdiv(width, TILE))
    column = tile * TILE + tl.arange(0, TILE)
    state += row * STATE_WIDTH
    inverse_temperature = tl.load(state + 2)
    live = inverse_temperature != 0
    inside = live & (column < whole_vectors(vocab_size, logits.data, ALIGNED))
    z = load_capped(row_start(logits, row, ALIGNED) + column, inside, cap, CAPPED)
    value = log_probability(z, tl.load(state), tl.load(state + 1), inverse_temperature)
    target = aligned_start(logprob, row * width, ALIGNED) + column
    in_row = column < whole_vectors(width, logits.data, ALIGNED)
    tl.store(target, tl.where(live, value, 0.0), mask=in_row)
