"""A row's softmax sums as integers in bins: reference/summary.py explains the method.

Each sum's bins are a ring buffer, with bin b in slot `b % 4`. So when the top bin rises, some slots
are cleared and nothing moves.
"""

import triton
import triton.language as tl

from samebits.core.numerics.triton import INF, LN2, exp2_bounded, log, max_nan, tree_sum
from samebits.logprob import contract
from samebits.logprob.triton.elements import UNDERFLOW

BINS = tl.constexpr(contract.BINS)
NO_BIN = tl.constexpr(-(2**60))
_FIXED_POINT = tl.constexpr(contract.FIXED_POINT)
_NEAR = tl.constexpr(contract.NEAR)
_HUGE = tl.constexpr(contract.HUGE)
_ROUNDER = tl.constexpr(1.5 * 2**52)  # float64
_ROUNDER_BITS = tl.constexpr(0x4338000000000000)


@triton.jit
def group_shift(max_logit: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """(K, pivot, offset) of a group, such that `y - K = (z - pivot) * scale + offset`."""
    y = max_logit.to(tl.float64) * scale.to(tl.float64)
    shifted = y + _ROUNDER
    whole = shifted - _ROUNDER
    near, huge = tl.abs(whole) < _NEAR, tl.abs(y) >= _HUGE
    rank = 128 * tl.abs(max_logit).to(tl.int32, bitcast=True).to(tl.int64) + _HUGE
    exponent = shifted.to(tl.int64, bitcast=True) - _ROUNDER_BITS
    exponent = tl.where(huge, tl.where(y < 0, -rank, rank), exponent)
    offset = tl.where(huge, 0.0, (tl.where(near, 0.0, y) - whole).to(tl.float32))
    return exponent, tl.where(near, 0.0, max_logit), offset


@triton.jit
def term(z: tl.tensor, scale: tl.tensor, pivot: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """(2^d, d) for d = y - K. In a group of -inf, d is NaN; `maximum` drops it, so 2^d is 0."""
    d = tl.maximum(tl.fma(z - pivot, scale, offset), UNDERFLOW)
    return exp2_bounded(d), d


@triton.jit
def to_fixed_point(
    exponent: tl.tensor, sum_exp: tl.tensor, sum_weighted: tl.tensor, sum_squared: tl.tensor
) -> tl.tuple:
    """A group's float32 sums in fixed point, scaled by the exponent's offset in its bin."""
    bin_offset = exponent & 15
    sum_exp = _fixed(sum_exp)
    sum_weighted = _fixed(sum_weighted) + (bin_offset - 15) * sum_exp
    return (
        sum_exp << bin_offset,
        sum_weighted << bin_offset,
        _fixed(sum_squared) << (2 * bin_offset & 15),
    )


@triton.jit
def _fixed(value: tl.tensor) -> tl.tensor:
    shifted = (value * _FIXED_POINT).to(tl.float64) + _ROUNDER
    return shifted.to(tl.int64, bitcast=True) - _ROUNDER_BITS


@triton.jit
def group_sums(chunks: tl.tuple, scale: tl.tensor) -> tl.tuple:
    """(max logit, K, the three fixed-point sums) of groups, given as four `[groups, 8]` chunks."""
    lanes = chunks[0]
    for step in tl.static_range(1, 4):
        lanes = max_nan(lanes, chunks[step])
    max_logit = tl.max(tl.minimum(lanes, INF), axis=1)  # a NaN counts as +inf
    exponent, pivot, offset = group_shift(max_logit, scale)

    e, d = term(chunks[0], scale, pivot[:, None], offset[:, None])
    sum_exp, sum_weighted, sum_squared = e, e * d, e * e
    for step in tl.static_range(1, 4):
        e, d = term(chunks[step], scale, pivot[:, None], offset[:, None])
        sum_exp += e
        sum_weighted, sum_squared = tl.fma(e, d, sum_weighted), tl.fma(e, e, sum_squared)
    sums = to_fixed_point(
        exponent, tree_sum(sum_exp), tree_sum(sum_weighted), tree_sum(sum_squared)
    )
    return max_logit, exponent, sums


@triton.jit
def slot_depths(top: tl.tensor) -> tl.tensor:
    """`[n, 4]`: how many bins below `top` each slot's bin is."""
    return (top.to(tl.int32)[:, None] - tl.arange(0, BINS)[None, :]) & (BINS - 1)


@triton.jit
def _distance(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return tl.minimum(high - low, BINS).to(tl.int32)[:, None]


@triton.jit
def add_to_bins(bins: tl.tensor, top: tl.tensor, bin: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Adds one value to each of `[n, 4]` rings, whose top bins become `max(top, bin)`."""
    new_top = tl.maximum(top, bin)
    depth = slot_depths(new_top)
    kept = tl.where(depth < _distance(new_top, top), 0, bins)
    return kept + tl.where(depth == _distance(new_top, bin), value[:, None], 0)


@triton.jit
def merge_bins(bins: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The `[4]` sum of `[n, 4]` rings."""
    kept = slot_depths(top) + _distance(tl.max(top), top) < BINS
    return tl.sum(tl.where(kept, bins, 0), axis=0)


@triton.jit
def _bin(bins: tl.tensor, top: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    is_slot = tl.arange(0, BINS) == (top - DEPTH) & (BINS - 1)
    return tl.sum(tl.where(is_slot, bins, 0)).to(tl.float64)


@triton.jit
def statistics(
    max_logit: tl.tensor,
    scale: tl.tensor,
    exp_bins: tl.tensor,
    weighted_bins: tl.tensor,
    squared_bins: tl.tensor,
) -> tl.tuple:
    """A row's (log_sum, entropy, sum of p^2) from its merged rings."""
    exponent, pivot, offset = group_shift(max_logit, scale)
    e, d = term(max_logit, scale, pivot, offset)
    # Dividing by the maximum's own terms gives a token of probability 1 a log-prob of exactly 0.
    term_exp, term_weighted, term_squared = to_fixed_point(exponent, e, e * d, e * e)

    sum_exp = tl.zeros((), tl.float64)
    sum_weighted, sum_squared = sum_exp, sum_exp
    for depth in tl.static_range(BINS - 1, -1, -1):
        in_bin = _bin(exp_bins, exponent >> 4, depth)
        sum_exp = sum_exp * 2.0**-16 + in_bin
        sum_weighted = sum_weighted * 2.0**-16 + (
            _bin(weighted_bins, exponent >> 4, depth) - 16.0 * depth * in_bin
        )
        sum_squared = sum_squared * 2.0**-16 + _bin(squared_bins, exponent >> 3, depth)

    ratio = sum_exp / term_exp.to(tl.float64)
    log_sum = log(ratio)
    mean_log2_gap = sum_weighted / sum_exp - term_weighted.to(tl.float64) / term_exp.to(tl.float64)
    entropy = tl.maximum((log_sum - mean_log2_gap * LN2).to(tl.float32), 0.0)
    sum_p_squared = (sum_squared / term_squared.to(tl.float64) / (ratio * ratio)).to(tl.float32)
    return log_sum.to(tl.float32), entropy, tl.minimum(sum_p_squared, 1.0)
