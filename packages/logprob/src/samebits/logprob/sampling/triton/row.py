"""A row as its program sees it: the groups' summaries and their weights.

The groups "in play" are all of them, until a filter lists fewer. Each of a program's warps takes a
share of consecutive ones, so a running sum over the shares is in the tokens' order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.core.numerics.triton import INF, ROUNDER
from samebits.logprob import contract as logprob_contract
from samebits.logprob.sampling import contract
from samebits.logprob.triton.summary import BINS, group_shift, group_sums, statistics, term

WARP = tl.constexpr(32)
GROUP, LANES = tl.constexpr(logprob_contract.GROUP), tl.constexpr(logprob_contract.LANES)
_WEIGHT_UNIT = tl.constexpr(2.0**contract.WEIGHT_BITS)
_SUM_TO_WEIGHT = tl.constexpr(contract.WEIGHT_BITS - contract.SUM_BITS)
_NEAR, _FAR = tl.constexpr(logprob_contract.NEAR // 2), tl.constexpr(16 * logprob_contract.BINS)
_ROUNDER, _ROUNDER_BITS = tl.constexpr(2.0**52), tl.constexpr(0x4330000000000000)  # float64


class Row(NamedTuple):
    logits: Any
    width: Any
    # Two int32 for each: the bits of its largest logit (+inf after a NaN), and its fixed-point sum.
    groups: Any
    ids: Any  # of the groups in play, if they are listed
    scale: Any
    max_logit: Any


@triton.jit
def sum_groups(
    logits: tl.tensor,
    width: tl.tensor,
    ids: tl.tensor,
    present: tl.tensor,
    scale: tl.tensor,
    cutoff: tl.tensor,
) -> tl.tuple:
    """(maxima, sums) of `[n]` groups, without the logits below `cutoff`, which may be None."""
    first = ids[:, None] * GROUP + tl.arange(0, LANES)[None, :]
    chunks = ()
    for step in tl.static_range(GROUP // LANES):
        column = first + step * LANES
        z = tl.load(logits + column, mask=present[:, None] & (column < width), other=-INF)
        z = z.to(tl.float32)
        if cutoff is not None:
            z = tl.where(z < cutoff, -INF, z)
        chunks += (z,)  # type: ignore[assignment]
    maxima, exponent, sums = group_sums(chunks, scale)
    return maxima, (sums[0] >> (exponent & 15)).to(tl.int32)


@triton.jit
def token_weights(z: tl.tensor, max_logit: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Probabilities as integers: about 2^39 for `max_logit`."""
    _, pivot, offset = group_shift(max_logit, scale)
    e, _ = term(z, scale, pivot, offset)
    return ((e * _WEIGHT_UNIT).to(tl.float64) + _ROUNDER).to(tl.int64, bitcast=True) - _ROUNDER_BITS


@triton.jit
def load_groups(row: Row, at: tl.tensor, present: tl.tensor, listed: tl.tensor) -> tl.tuple:
    """(ids, maxima, sums) of the groups in play at these places."""
    ids = at
    if row.ids is not None:
        ids = tl.load(row.ids + at, mask=present & listed, other=at)
    sums = tl.load(row.groups + 2 * ids + 1, mask=present, other=0)
    return ids, load_maxima(row.groups, ids, present), sums


@triton.jit
def load_maxima(groups: tl.tensor, ids: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load((groups + 2 * ids).to(tl.pointer_type(tl.float32)), mask=present, other=-INF)


@triton.jit
def shares(count: tl.tensor, SHARES: tl.constexpr) -> tl.tuple:
    """(the places of each share's first 32 groups, the size of a share)."""
    size = tl.cdiv(count, SHARES * WARP) * WARP
    return tl.arange(0, SHARES)[:, None] * size + tl.arange(0, WARP)[None, :], size


@triton.jit
def _gaps(row: Row, maxima: tl.tensor) -> tl.tensor:
    """How far the groups' exponents are below the row's, up to where they count for nothing."""
    top = tl.fma(row.max_logit, row.scale, ROUNDER)
    if tl.abs(top - ROUNDER) < _NEAR:  # as for all ordinary logits
        own = tl.maximum(tl.fma(maxima, row.scale, ROUNDER), top - _FAR)
        gaps = top.to(tl.int32, bitcast=True) - own.to(tl.int32, bitcast=True)
    else:
        exact = group_shift(row.max_logit, row.scale)[0] - group_shift(maxima, row.scale)[0]
        gaps = tl.minimum(exact, _FAR).to(tl.int32)
    return gaps


@triton.jit
def group_weights(row: Row, maxima: tl.tensor, sums: tl.tensor, greedy: tl.tensor) -> tl.tuple:
    """(weights in the unit of `token_weights`, gaps). In a greedy row, the best groups weigh 1."""
    gaps = _gaps(row, maxima)
    weights = ((sums.to(tl.int64) << (_SUM_TO_WEIGHT + 1) >> tl.minimum(gaps, 63)) + 1) >> 1
    return tl.where(greedy, (maxima == row.max_logit).to(tl.int64), weights), gaps


@triton.jit
def add_groups(
    row: Row, count: tl.tensor, listed: tl.tensor, greedy: tl.tensor, SHARES: tl.constexpr
) -> tl.tuple:
    """(each share's weight, the ring of bins that gives the log-sum: see triton/summary.py)."""
    first, size = shares(count, SHARES)
    top = group_shift(row.max_logit, row.scale)[0].to(tl.int32)
    total = tl.zeros(first.shape, tl.int64)
    bins = (total, total, total, total)
    for step in range(0, size, WARP):
        at = first + step
        _, maxima, sums = load_groups(row, at, at < count, listed)
        weights, gaps = group_weights(row, maxima, sums, greedy)
        total += weights
        slot = tl.where(gaps + (~top & 15) < _FAR, ((top - gaps) >> 4) & (BINS - 1), -1)
        value = sums.to(tl.int64) << ((top - gaps) & 15)
        added = ()
        for each in tl.static_range(BINS):
            added += (bins[each] + tl.where(slot == each, value, 0),)  # type: ignore[assignment]
        bins = added
    joined = tl.join(tl.join(bins[0], bins[2]), tl.join(bins[1], bins[3]))
    return tl.sum(total, axis=1), tl.reshape(tl.sum(joined, axis=1), (SHARES, BINS))


@triton.jit
def log_sum(row: Row, bins: tl.tensor) -> tl.tensor:
    bins = tl.sum(bins, axis=0)
    return statistics(row.max_logit, row.scale, bins, bins, bins)[0]


@triton.jit
def first_past(weights: tl.tensor, point: tl.tensor) -> tl.tuple:
    """The first index whose running sum passes `point`, and how far into its weight that is."""
    before = tl.cumsum(weights) <= point
    index, skipped = tl.split(tl.sum(tl.join(before.to(tl.int64), tl.where(before, weights, 0)), 0))
    return index.to(tl.int32), point - skipped
