"""A row's prologue (is it skipped or invalid?) and epilogue (its outputs), sharded or not.

A part is the stored sums over one split of a row: three rings of bins, then the max logit.
"""

from typing import Any

import triton
import triton.language as tl

from samebits.core.numerics.triton import INF, divide, nan
from samebits.logprob import contract, message
from samebits.logprob.calls import Score, targets_per_row
from samebits.logprob.triton.elements import STATE_WIDTH
from samebits.logprob.triton.summary import BINS, group_shift, merge_bins, statistics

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
    """(the row is neither masked nor wholly ignored, one of its targets is out of range)."""
    worst = tl.zeros((), tl.int32)  # 0: all ignored; 1: some scored; 2: some out of range
    if targets is not None:
        for first in range(0, per_row, TARGET_TILE):
            k = first + tl.arange(0, TARGET_TILE)
            target = tl.load(targets + row * per_row + k, mask=k < per_row).to(tl.int64)
            status = tl.where((target < 0) | (target >= vocab_size), 2, 1)
            scored = (k < per_row) & (target != ignore_index)
            worst = tl.maximum(worst, tl.max(tl.where(scored, status, 0)))
    active = (worst > 0) | (per_row == 0)
    if mask is not None:
        active &= tl.load(mask + row) != 0
    return active, worst == 2


@triton.jit
def in_range(temperature: tl.tensor) -> tl.tensor:
    return (temperature >= _MIN_SCALE) & (temperature <= _MAX_SCALE)


@triton.jit
def load_parts(
    parts: tl.tensor, present: tl.tensor, scale: tl.tensor, STATS: tl.constexpr
) -> tl.tuple:
    """(max logit, its exponent, three rings) of the parts at `[n]` addresses."""
    bits = tl.load(parts + LARGEST, mask=present, other=0).to(tl.int32)
    max_logit = tl.where(present, bits.to(tl.float32, bitcast=True), -INF)
    max_exponent, _, _ = group_shift(max_logit, scale)
    slots = parts[:, None] + tl.arange(0, BINS)[None, :]
    exp_bins = tl.load(slots, mask=present[:, None], other=0)
    weighted_bins = tl.zeros_like(exp_bins)
    squared_bins = weighted_bins
    if STATS:
        weighted_bins = tl.load(slots + BINS, mask=present[:, None], other=0)
        squared_bins = tl.load(slots + 2 * BINS, mask=present[:, None], other=0)
    return max_logit, max_exponent, exp_bins, weighted_bins, squared_bins


@triton.jit
def merge_parts(parts: tl.tuple) -> tl.tuple:
    """Merges what `load_parts` returns into (max logit, three rings)."""
    max_logit, max_exponent, exp_bins, weighted_bins, squared_bins = parts
    row_max = tl.max(max_logit)
    return (
        tl.where(row_max == 0, 0.0, row_max),  # turns -0 into +0
        merge_bins(exp_bins, max_exponent >> 4),
        merge_bins(weighted_bins, max_exponent >> 4),
        merge_bins(squared_bins, max_exponent >> 3),
    )


@triton.jit
def write_state(
    row: tl.tensor,
    merged: tl.tuple,
    scale: tl.tensor,
    temperature: tl.tensor,
    active: tl.tensor,
    invalid: tl.tensor,
    entropy: tl.tensor,
    logsumexp: tl.tensor,
    sum_p_squared: tl.tensor,
    state: tl.tensor,
    STATS: tl.constexpr,
) -> tl.tuple:
    """Stores a row's state and statistics. Returns (finite, max, log_sum, 1 / temperature)."""
    max_logit, exp_bins, weighted_bins, squared_bins = merged
    log_sum, row_entropy, row_squares = statistics(
        max_logit, scale, exp_bins, weighted_bins, squared_bins
    )
    if not STATS:
        row_entropy, row_squares = 0.0, 0.0
    finite = active & ~invalid & (tl.abs(max_logit) < INF)
    fill = tl.where(active, nan(), 0.0)
    inverse_temperature = tl.where(finite, divide(1.0, temperature), fill)
    if state is not None:
        fields = (max_logit, log_sum, inverse_temperature, row_entropy, row_squares)
        for field in tl.static_range(STATE_WIDTH):
            tl.store(state + row * STATE_WIDTH + field, tl.where(finite, fields[field], fill))
    if STATS:
        tl.store(entropy + row, tl.where(finite, row_entropy, fill))
    if sum_p_squared is not None:
        no_sum = tl.where(active & ~invalid & (max_logit == -INF), -INF, fill)
        row_logsumexp = tl.fma(max_logit, inverse_temperature, log_sum)
        tl.store(logsumexp + row, tl.where(finite, row_logsumexp, no_sum))
        tl.store(sum_p_squared + row, tl.where(finite, row_squares, fill))
    return finite, max_logit, log_sum, inverse_temperature
