"""Forward: programs sum parts of rows, and one program a row merges them and scores its targets."""

import torch
import triton
import triton.language as tl

from samebits.core.cuda import multiprocessors
from samebits.core.layout import as_rows
from samebits.core.numerics.triton import INF, LOG2E, nan
from samebits.core.triton import (
    Kernel,
    RowsArgument,
    aligned_start,
    row_start,
    rows_argument,
    whole_vectors,
)
from samebits.logprob import contract
from samebits.logprob.calls import Score, Scores, targets_per_row
from samebits.logprob.triton.elements import STATE_WIDTH, load_capped, load_or, log_probability
from samebits.logprob.triton.summary import (
    BINS,
    NO_BIN,
    add_to_bins,
    anchor,
    group_terms,
    merge_bins,
    statistics,
)

SUM_WARPS = 4  # a thread takes one group at a time
ROW_TILE = 4096
MAX_SPLITS = tl.constexpr(32)

_GROUP, _LANES = tl.constexpr(contract.GROUP), tl.constexpr(contract.LANES)
_MIN_SCALE, _MAX_SCALE = tl.constexpr(contract.MIN_SCALE), tl.constexpr(contract.MAX_SCALE)
_PART_WIDTH = tl.constexpr(3 * contract.BINS + 1)  # three rings, and the largest logit's bits
_TARGET_TILE = tl.constexpr(32)


def split_count(rows: int, vocab_size: int, device_index: int) -> int:
    """Programs a row: enough to fill the GPU, while each has a tile to do."""
    tiles = triton.cdiv(vocab_size, 32 * SUM_WARPS * contract.GROUP)
    return min(triton.cdiv(8 * multiprocessors(device_index), rows), tiles, MAX_SPLITS.value)


def score(call: Score, out: Scores) -> None:
    if call.logits.numel() == 0:
        return
    logits = as_rows(call.logits)
    splits = split_count(logits.rows, call.vocab_size, call.logits.get_device())
    aligned = logits.aligned and call.vocab_size * call.logits.itemsize % 16 == 0
    source = {
        "logits": rows_argument(logits),
        "vocab_size": call.vocab_size,
        "cap": call.softcap or 0.0,
        "CAPPED": call.softcap is not None,
    }
    rows = {
        "targets": call.targets,
        "per_row": targets_per_row(call),
        "ignore_index": call.ignore_index,
        "mask": call.mask,
        "temperatures": call.temperatures,
        "temperature": call.temperature,
        "parts": call.logits.new_empty((logits.rows * splits, _PART_WIDTH.value), dtype=torch.int64),
        "splits": splits,
        "STATS": call.with_stats,
    }
    _sum_parts(
        (logits.rows * splits,),
        **source,
        **rows,
        ALIGNED=aligned,
        GROUPS=32 * SUM_WARPS,
        num_warps=SUM_WARPS,
    )
    _finish_rows((logits.rows,), **source, **rows, **out._asdict(), num_warps=1)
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


@triton.jit
def _row_status(
    row: tl.tensor,
    targets: tl.tensor,
    per_row: tl.tensor,
    ignore_index: tl.tensor,
    mask: tl.tensor,
    vocab_size: tl.tensor,
) -> tl.tuple:
    """Whether the row counts, and whether one of its targets is out of range."""
    worst = tl.zeros((), tl.int32)  # 0: all ignored; 1: some scored; 2: some out of range
    if targets is not None:
        for first in range(0, per_row, _TARGET_TILE):
            k = first + tl.arange(0, _TARGET_TILE)
            target = tl.load(targets + row * per_row + k, mask=k < per_row).to(tl.int64)
            status = tl.where((target < 0) | (target >= vocab_size), 2, 1)
            scored = (k < per_row) & (target != ignore_index)
            worst = tl.maximum(worst, tl.max(tl.where(scored, status, 0)))
    live = (worst > 0) | (per_row == 0)
    if mask is not None:
        live &= tl.load(mask + row) != 0
    return live, worst == 2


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
    row, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    start = row_start(logits, row, ALIGNED)
    end = whole_vectors(vocab_size, logits.data, ALIGNED)
    live, _ = _row_status(row, targets, per_row, ignore_index, mask, vocab_size)
    scale = tl.div_rn(LOG2E, load_or(temperatures, row, temperature))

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

    part = parts + tl.program_id(0).to(tl.int64) * _PART_WIDTH
    slot = tl.arange(0, BINS)
    tl.store(part + 3 * BINS, tl.max(largest).to(tl.int32, bitcast=True))
    tl.store(part + slot, merge_bins(masses, highest >> 4))
    if STATS:
        tl.store(part + BINS + slot, merge_bins(moments, highest >> 4))
        tl.store(part + 2 * BINS + slot, merge_bins(squares, highest >> 3))


@triton.jit
def _merged_statistics(
    parts: tl.tensor, splits: tl.tensor, scale: tl.tensor, STATS: tl.constexpr
) -> tl.tuple:
    """(largest, log_sum, entropy, sum of p^2) of a row's parts."""
    split = tl.arange(0, MAX_SPLITS)
    part, present = parts + split * _PART_WIDTH, split < splits
    bits = tl.load(part + 3 * BINS, mask=present, other=0).to(tl.int32)
    largest = tl.where(present, bits.to(tl.float32, bitcast=True), -INF)
    highest, _, _ = anchor(largest, scale)
    slots = part[:, None] + tl.arange(0, BINS)[None, :]
    masses = merge_bins(tl.load(slots, mask=present[:, None], other=0), highest >> 4)
    moments, squares = masses, masses  # unused without STATS
    if STATS:
        moments = merge_bins(tl.load(slots + BINS, mask=present[:, None], other=0), highest >> 4)
        squares = tl.load(slots + 2 * BINS, mask=present[:, None], other=0)
        squares = merge_bins(squares, highest >> 3)
    row_largest = tl.max(largest)
    row_largest = tl.where(row_largest == 0, 0.0, row_largest)  # of two zeros, +0
    log_sum, entropy, sum_p_squared = statistics(row_largest, scale, masses, moments, squares)
    if not STATS:
        entropy, sum_p_squared = 0.0, 0.0
    return row_largest, log_sum, entropy, sum_p_squared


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
    live, bad = _row_status(row, targets, per_row, ignore_index, mask, vocab_size)
    temperature = load_or(temperatures, row, temperature)
    bad |= ~((temperature >= _MIN_SCALE) & (temperature <= _MAX_SCALE))
    largest, log_sum, row_entropy, row_squares = _merged_statistics(
        parts + row * splits * _PART_WIDTH, splits, tl.div_rn(LOG2E, temperature), STATS
    )

    usable = live & ~bad & (tl.abs(largest) < INF)
    otherwise = tl.where(live, nan(), 0.0)
    inverse_temperature = tl.where(usable, tl.div_rn(1.0, temperature), otherwise)
    if state is not None:
        fields = (largest, log_sum, inverse_temperature, row_entropy, row_squares)
        for field in tl.static_range(STATE_WIDTH):
            tl.store(state + row * STATE_WIDTH + field, tl.where(usable, fields[field], otherwise))
    if STATS:
        no_sum = tl.where(live & ~bad & (largest == -INF), -INF, otherwise)
        row_logsumexp = tl.fma(largest, inverse_temperature, log_sum)
        tl.store(logsumexp + row, tl.where(usable, row_logsumexp, no_sum))
        tl.store(entropy + row, tl.where(usable, row_entropy, otherwise))
        tl.store(sum_p_squared + row, tl.where(usable, row_squares, otherwise))

    if targets is not None:
        start = row_start(logits, row, False)
        for first in range(0, per_row, _TARGET_TILE):
            k = first + tl.arange(0, _TARGET_TILE)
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
    tiles = tl.cdiv(width, TILE)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    state += row * STATE_WIDTH
    inverse_temperature = tl.load(state + 2)
    live = inverse_temperature != 0
    inside = live & (column < whole_vectors(vocab_size, logits.data, ALIGNED))
    z = load_capped(row_start(logits, row, ALIGNED) + column, inside, cap, CAPPED)
    value = log_probability(z, tl.load(state), tl.load(state + 1), inverse_temperature)
    target = aligned_start(logprob, row * width, ALIGNED) + column
    in_row = column < whole_vectors(width, logits.data, ALIGNED)
    tl.store(target, tl.where(live, value, 0.0), mask=in_row)
