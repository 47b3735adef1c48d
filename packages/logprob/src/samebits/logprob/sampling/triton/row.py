"""A row as its program sees it: the groups' summaries and their weights.

The groups "in play" are all of them, until a filter lists fewer. Each of a program's warps takes a
share of consecutive ones, so a running sum over the shares is in the tokens' order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.core.numerics.triton import INF, ROUNDER, log
from samebits.logprob import contract as logprob_contract
from samebits.logprob.sampling import contract
from samebits.logprob.triton.summary import group_shift, group_sums, term, to_fixed_point

WARP = tl.constexpr(32)
GROUP, LANES = tl.constexpr(logprob_contract.GROUP), tl.constexpr(logprob_contract.LANES)
_EMPTY = tl.constexpr(0xFF800000)  # the summary of a group of -inf
_WEIGHT_UNIT = tl.constexpr(2.0**contract.WEIGHT_BITS)
_SUM_TO_WEIGHT = tl.constexpr(contract.WEIGHT_BITS - contract.SUM_BITS)
_NEAR, _FAR = tl.constexpr(logprob_contract.NEAR // 2), tl.constexpr(16 * logprob_contract.BINS)
_ROUNDER, _ROUNDER_BITS = tl.constexpr(2.0**52), tl.constexpr(0x4330000000000000)  # float64


class Row(NamedTuple):
    logits: Any
    width: Any
    groups: Any  # their summaries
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
    """The summaries of `[n]` groups, without the logits below `cutoff`, which may be None.

    A summary is an int64: the fixed-point sum, above the bits of the largest logit.
    """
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
    return sums[0] >> (exponent & 15) << 32 | maxima.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def token_weights(z: tl.tensor, max_logit: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Probabilities as integers: about 2^39 for `max_logit`."""
    _, pivot, offset = group_shift(max_logit, scale)
    e, _ = term(z, scale, pivot, offset)
    return ((e * _WEIGHT_UNIT).to(tl.float64) + _ROUNDER).to(tl.int64, bitcast=True) - _ROUNDER_BITS


@triton.jit
def load_summaries(groups: tl.tensor, ids: tl.tensor, present: tl.tensor) -> tl.tuple:
    """(maxima, sums). A maximum is +inf after a NaN."""
    summaries = tl.load(groups + ids, mask=present, other=_EMPTY)
    return summaries.to(tl.int32).to(tl.float32, bitcast=True), (summaries >> 32).to(tl.int32)


@triton.jit
def load_groups(row: Row, at: tl.tensor, count: tl.tensor, listed: tl.tensor) -> tl.tuple:
    """(ids, maxima, sums) of the groups in play at these places."""
    ids = at
    if row.ids is not None:
        ids = tl.load(row.ids + at, mask=listed & (at < count), other=at)
    maxima, sums = load_summaries(row.groups, ids, at < count)
    return ids, maxima, sums


@triton.jit
def shares(count: tl.tensor, SHARES: tl.constexpr) -> tl.tuple:
    """(the places of each share's first 32 groups, the size of a share).

    They have one axis, since with two Triton would lay a gather's threads across the shares.
    """
    size, thread = tl.cdiv(count, SHARES * WARP) * WARP, tl.arange(0, SHARES * WARP)
    return thread // WARP * size + thread % WARP, size


@triton.jit
def by_share(values: tl.tensor) -> tl.tensor:
    return tl.reshape(values, (values.shape[0] // WARP, WARP))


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
    """(each share's weight, logprob's S: the sum of the bins that triton/summary.py describes)."""
    first, size = shares(count, SHARES)
    above = ~group_shift(row.max_logit, row.scale)[0].to(tl.int32) & 15  # to the top bin's end
    total = tl.zeros(first.shape, tl.int64)
    bin0, bin1, bin2, bin3 = total, total, total, total
    for step in range(0, size, WARP):
        _, maxima, sums = load_groups(row, first + step, count, listed)
        weights, gaps = group_weights(row, maxima, sums, greedy)
        depth, factor = (gaps + above) >> 4, (1 << (~(gaps + above) & 15)).to(tl.int64)
        total += weights
        bin0 += tl.where(depth == 0, sums, 0) * factor
        bin1 += tl.where(depth == 1, sums, 0) * factor
        bin2 += tl.where(depth == 2, sums, 0) * factor
        bin3 += tl.where(depth == 3, sums, 0) * factor
    bins = tl.sum(tl.join(tl.join(bin0, bin1), tl.join(bin2, bin3)), axis=0).to(tl.float64)
    upper, lower = tl.split(bins)
    sum0, sum1 = tl.split(upper)
    sum2, sum3 = tl.split(lower)
    sum_exp = ((sum3 * 2.0**-16 + sum2) * 2.0**-16 + sum1) * 2.0**-16 + sum0
    return tl.sum(by_share(total), axis=1), sum_exp


@triton.jit
def log_sums(row: Row, sum_exp: tl.tensor) -> tl.tensor:
    """logprob's L, for each value of S."""
    exponent, pivot, offset = group_shift(row.max_logit, row.scale)
    e, _ = term(row.max_logit, row.scale, pivot, offset)
    return log(sum_exp / to_fixed_point(exponent, e, e, e)[0].to(tl.float64)).to(tl.float32)


@triton.jit
def first_past(weights: tl.tensor, point: tl.tensor) -> tl.tuple:
    """The first index whose running sum passes `point`, and how far into its weight that is."""
    before = tl.cumsum(weights) <= point
    return tl.sum(before.to(tl.int32)), point - tl.sum(tl.where(before, weights, 0))
