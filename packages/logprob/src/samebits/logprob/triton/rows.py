"""The first and last steps for a row, whether its logits lie in one tensor or in shards."""

from typing import Any

import triton
import triton.language as tl

from samebits.core.numerics.triton import INF, divide, nan
from samebits.logprob import contract, message
from samebits.logprob.calls import Score, targets_per_row
from samebits.logprob.triton.elements import STATE_WIDTH
from samebits.logprob.triton.summary import BINS, anchor, merge_bins, statistics

PART_WORDS, LARGEST = tl.constexpr(message.PART_WORDS), tl.constexpr(message.LARGEST)
TARGET_TILE = tl.constexpr(32)
_MIN_SCALE, _MAX_SCALE = tl.constexpr(contract.MIN_SCALE), tl.constexpr(contract.MAX_SCALE)


def row_arguments(call: Score) -> dict[str, Any]:
    """What the kernels need to know of each row, beside its logits."""
    return {
        "targets": call.targets,
        "per_row": targets_per_row(call),
        "ignore_index": call.ignore_index,
        "mask": call.mask,
        "temperatures": call.temperatures,
        "temperature": call.temperature,
        "STATS": call.with_stats,
    }


@triton.jit
def row_status(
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
        for first in range(0, per_row, TARGET_TILE):
            k = first + tl.arange(0, TARGET_TILE)
            target = tl.load(targets + row * per_row + k, mask=k < per_row).to(tl.int64)
            status = tl.where((target < 0) | (target >= vocab_size), 2, 1)
            scored = (k < per_row) & (target != ignore_index)
            worst = tl.maximum(worst, tl.max(tl.where(scored, status, 0)))
    live = (worst > 0) | (per_row == 0)
    if mask is not None:
        live &= tl.load(mask + row) != 0
    return live, worst == 2


@triton.jit
def is_usable(temperature: tl.tensor) -> tl.tensor:
    return (temperature >= _MIN_SCALE) & (temperature <= _MAX_SCALE)


@triton.jit
def load_parts(
    parts: tl.tensor, present: tl.tensor, scale: tl.tensor, STATS: tl.constexpr
) -> tl.tuple:
    """(largest logit, its exponent, three rings) of the parts at `[n]` addresses."""
    bits = tl.load(parts + LARGEST, mask=present, other=0).to(tl.int32)
    largest = tl.where(present, bits.to(tl.float32, bitcast=True), -INF)
    highest, _, _ = anchor(largest, scale)
    slots = parts[:, None] + tl.arange(0, BINS)[None, :]
    masses = tl.load(slots, mask=present[:, None], other=0)
    moments = tl.zeros_like(masses)
    squares = moments
    if STATS:
        moments = tl.load(slots + BINS, mask=present[:, None], other=0)
        squares = tl.load(slots + 2 * BINS, mask=present[:, None], other=0)
    return largest, highest, masses, moments, squares


@triton.jit
def merge_parts(parts: tl.tuple) -> tl.tuple:
    """(largest logit, three rings) of what `load_parts` returns."""
    largest, highest, masses, moments, squares = parts
    row_largest = tl.max(largest)
    return (
        tl.where(row_largest == 0, 0.0, row_largest),  # of two zeros, +0
        merge_bins(masses, highest >> 4),
        merge_bins(moments, highest >> 4),
        merge_bins(squares, highest >> 3),
    )


@triton.jit
def write_state(
    row: tl.tensor,
    merged: tl.tuple,
    scale: tl.tensor,
    temperature: tl.tensor,
    live: tl.tensor,
    bad: tl.tensor,
    entropy: tl.tensor,
    logsumexp: tl.tensor,
    sum_p_squared: tl.tensor,
    state: tl.tensor,
    STATS: tl.constexpr,
) -> tl.tuple:
    """Writes a row's state and statistics. Returns (usable, largest, log_sum, 1 / temperature)."""
    largest, masses, moments, squares = merged
    log_sum, row_entropy, row_squares = statistics(largest, scale, masses, moments, squares)
    if not STATS:
        row_entropy, row_squares = 0.0, 0.0
    usable = live & ~bad & (tl.abs(largest) < INF)
    otherwise = tl.where(live, nan(), 0.0)
    inverse_temperature = tl.where(usable, divide(1.0, temperature), otherwise)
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
    return usable, largest, log_sum, inverse_temperature
