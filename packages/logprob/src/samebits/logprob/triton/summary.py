"""The integer sums of reference/summary.py.

Bins live in a ring: slot `b % 4` holds bin b, so a new top bin clears slots and moves nothing.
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
def anchor(largest: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """(K, pivot, offset) of a group, such that `y - K = (z - pivot) * scale + offset`."""
    y = largest.to(tl.float64) * scale.to(tl.float64)
    shifted = y + _ROUNDER
    whole = shifted - _ROUNDER
    near, huge = tl.abs(whole) < _NEAR, tl.abs(y) >= _HUGE
    rank = 128 * tl.abs(largest).to(tl.int32, bitcast=True).to(tl.int64) + _HUGE
    exponent = shifted.to(tl.int64, bitcast=True) - _ROUNDER_BITS
    exponent = tl.where(huge, tl.where(y < 0, -rank, rank), exponent)
    offset = tl.where(huge, 0.0, (tl.where(near, 0.0, y) - whole).to(tl.float32))
    return exponent, tl.where(near, 0.0, largest), offset


@triton.jit
def term(z: tl.tensor, scale: tl.tensor, pivot: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """(2^d, d). In a group of masks d is NaN, which `maximum` drops, so its terms are 0."""
    d = tl.maximum(tl.fma(z - pivot, scale, offset), UNDERFLOW)
    return exp2_bounded(d), d


@triton.jit
def placed(exponent: tl.tensor, mass: tl.tensor, moment: tl.tensor, square: tl.tensor) -> tl.tuple:
    """A group's float32 sums in fixed point, shifted to their place in a bin."""
    place = exponent & 15
    mass = _fixed(mass)
    moment = _fixed(moment) + (place - 15) * mass
    return mass << place, moment << place, _fixed(square) << (2 * place & 15)


@triton.jit
def _fixed(value: tl.tensor) -> tl.tensor:
    shifted = (value * _FIXED_POINT).to(tl.float64) + _ROUNDER
    return shifted.to(tl.int64, bitcast=True) - _ROUNDER_BITS


@triton.jit
def group_terms(quarters: tl.tuple, scale: tl.tensor) -> tl.tuple:
    """The largest logit, K and the placed sums of groups given as four `[groups, 8]` tiles."""
    lanes = quarters[0]
    for step in tl.static_range(1, 4):
        lanes = max_nan(lanes, quarters[step])
    largest = tl.max(tl.minimum(lanes, INF), axis=1)  # a NaN counts as +inf
    exponent, pivot, offset = anchor(largest, scale)

    e, d = term(quarters[0], scale, pivot[:, None], offset[:, None])
    mass, moment, square = e, e * d, e * e
    for step in tl.static_range(1, 4):
        e, d = term(quarters[step], scale, pivot[:, None], offset[:, None])
        mass, moment, square = mass + e, tl.fma(e, d, moment), tl.fma(e, e, square)
    return largest, exponent, placed(exponent, tree_sum(mass), tree_sum(moment), tree_sum(square))


@triton.jit
def slot_ages(top: tl.tensor) -> tl.tensor:
    """`[n, 4]`: how many bins below `top` each slot's bin is."""
    return (top.to(tl.int32)[:, None] - tl.arange(0, BINS)[None, :]) & (BINS - 1)


@triton.jit
def _distance(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return tl.minimum(high - low, BINS).to(tl.int32)[:, None]


@triton.jit
def add_to_bins(bins: tl.tensor, top: tl.tensor, bin: tl.tensor, value: tl.tensor) -> tl.tensor:
    """The `[n, 4]` rings after adding a value each. Their tops become `max(top, bin)`."""
    new_top = tl.maximum(top, bin)
    age = slot_ages(new_top)
    kept = tl.where(age < _distance(new_top, top), 0, bins)
    return kept + tl.where(age == _distance(new_top, bin), value[:, None], 0)


@triton.jit
def merge_bins(bins: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The `[4]` sum of `[n, 4]` rings."""
    in_reach = slot_ages(top) + _distance(tl.max(top), top) < BINS
    return tl.sum(tl.where(in_reach, bins, 0), axis=0)


@triton.jit
def _bin(bins: tl.tensor, top: tl.tensor, AGE: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, BINS) == (top - AGE) & (BINS - 1), bins, 0)).to(tl.float64)


@triton.jit
def statistics(
    largest: tl.tensor, scale: tl.tensor, masses: tl.tensor, moments: tl.tensor, squares: tl.tensor
) -> tl.tuple:
    """A row's (log_sum, entropy, sum of p^2) from its merged rings."""
    exponent, pivot, offset = anchor(largest, scale)
    e, d = term(largest, scale, pivot, offset)
    own_mass, own_moment, own_square = placed(exponent, e, e * d, e * e)

    mass = tl.zeros((), tl.float64)
    moment, square = mass, mass
    for age in tl.static_range(BINS - 1, -1, -1):
        in_bin = _bin(masses, exponent >> 4, age)
        mass = mass * 2.0**-16 + in_bin
        moment = moment * 2.0**-16 + (_bin(moments, exponent >> 4, age) - 16.0 * age * in_bin)
        square = square * 2.0**-16 + _bin(squares, exponent >> 3, age)

    ratio = mass / own_mass.to(tl.float64)
    log_sum = log(ratio)
    mean_gap = moment / mass - own_moment.to(tl.float64) / own_mass.to(tl.float64)
    entropy = tl.maximum((log_sum - mean_gap * LN2).to(tl.float32), 0.0)
    sum_p_squared = (square / own_square.to(tl.float64) / (ratio * ratio)).to(tl.float32)
    return log_sum.to(tl.float32), entropy, tl.minimum(sum_p_squared, 1.0)
