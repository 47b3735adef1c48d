"""Top-k, top-p and min-p. Each is a cutoff, found without sorting.

The groups' maxima are logits too, so a cutoff among them alone is a lower bound for the row's. Only
the groups that reach the bound are read again, and a radix select over them is exact.
"""

import triton
import triton.language as tl

from samebits.core.numerics.triton import INF, log
from samebits.logprob.sampling.triton.row import (
    GROUP,
    LANES,
    WARP,
    Row,
    add_groups,
    by_share,
    first_past,
    load_summaries,
    shares,
    sum_groups,
    token_weights,
)

BUCKET_BITS = tl.constexpr(9)
BUCKETS = tl.constexpr(1 << BUCKET_BITS.value)
_FOLD = tl.constexpr(4)  # top-k needs only a few maxima for each k, and fewer are quicker
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # the lowest finite float32


@triton.jit
def _key(z: tl.tensor, UNUSED: tl.constexpr) -> tl.tensor:
    """Integers in the order of the logits, without their UNUSED low bits."""
    magnitude = tl.abs(z).to(tl.int32, bitcast=True) >> UNUSED
    return tl.where(z < 0, -magnitude, magnitude)


@triton.jit
def _value(key: tl.tensor, UNUSED: tl.constexpr) -> tl.tensor:
    magnitude = (tl.abs(key) << UNUSED).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def _bound(
    row: Row, z: tl.tensor, weights: tl.tensor, low: tl.tensor, target: tl.tensor, close: tl.tensor
) -> tl.tensor:
    """A logit from which up the weights of `z`, some of the row's logits, reach the target.

    It bisects the bfloat16 values from `low` up, and stops early at a sum of at most `close`. It
    gives -inf if none will do.
    """
    below, above, bound = _key(low, 16) - 1, _key(row.max_logit, 16), -INF
    while below < above:
        middle = (below + above + 1) >> 1
        total = tl.sum(tl.where(z >= _value(middle, 16), weights, 0))
        if total >= target:
            below, bound = middle, _value(middle, 16)
        if total < target or total <= close:
            above = middle - 1
    return bound


@triton.jit
def _top_k_bound(row: Row, best: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    best = tl.max(tl.reshape(best, (_FOLD, best.shape[0] // _FOLD)), axis=0)
    return _bound(row, best, 1, tl.min(tl.where(best > -INF, best, INF)), top_k, 2 * top_k)


@triton.jit
def _top_p_bound(
    row: Row, best: tl.tensor, temperature: tl.tensor, target: tl.tensor, total: tl.tensor
) -> tl.tensor:
    # Tokens too light to make up the excess even if all were like them lie below the cutoff. The
    # margins cover the rounding between the groups' weights and the tokens'.
    excess = tl.maximum(total - target - (total >> 14) - row.width, 0).to(tl.float64)
    ratio = tl.minimum(excess * 2.0**-40 / row.width.to(tl.float64), 1.0)
    floor = _logit_at(ratio, row.max_logit, temperature)
    # Rounded down, so that they have an int32 sum.
    weights = (token_weights(best, row.max_logit, row.scale) >> 22).to(tl.int32)
    return tl.maximum(floor, _bound(row, best, weights, floor, (target >> 22) + 1, 0))


@triton.jit
def _list_groups(row: Row, count: tl.tensor, bound: tl.tensor, SHARES: tl.constexpr) -> tl.tensor:
    """Lists the groups that have a finite logit from `bound` up, and returns their number."""
    first, size = shares(count, SHARES)
    own, bound = tl.zeros(first.shape, tl.int32), tl.maximum(bound, _LOWEST)
    for step in range(0, size, WARP):
        maxima, _ = load_summaries(row.groups, first + step, first + step < count)
        own += (maxima >= bound).to(tl.int32)
    place = tl.min(by_share(tl.cumsum(own) - own), axis=1, keep_dims=True)
    for step in range(0, size, WARP):
        maxima, _ = load_summaries(row.groups, first + step, first + step < count)
        kept = by_share(maxima >= bound).to(tl.int32)
        places = tl.reshape(place + tl.cumsum(kept, axis=1) - 1, first.shape)
        tl.store(row.ids + places, first + step, mask=maxima >= bound)
        place += tl.sum(kept, axis=1, keep_dims=True)
    tl.debug_barrier()
    return tl.sum(own)


@triton.jit
def _fill_histogram(
    row: Row,
    count: tl.tensor,
    histogram: tl.tensor,
    window: tl.tuple,
    UNUSED: tl.constexpr,
    BY_WEIGHT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Adds the listed logits whose keys are at most `span` below `top`.

    A thread takes eight logits of one group, one at a time. As a tile with two axes, they would be
    exchanged between threads for the atomics.
    """
    top, span, shift = window
    PARTS: tl.constexpr = GROUP // LANES
    thread = tl.arange(0, TILE * PARTS)
    for first in range(0, count, TILE):
        at = first + thread // PARTS
        ids = tl.load(row.ids + at, mask=at < count, other=tl.cdiv(row.width, GROUP))
        column = ids * GROUP + thread % PARTS
        logits, left = row.logits + column, row.width - column
        loaded = ()
        for step in tl.static_range(0, GROUP, PARTS):
            loaded += (tl.load(logits + step, mask=step < left, other=-INF),)  # type: ignore[assignment]
        for step in tl.static_range(LANES):
            z = loaded[step].to(tl.float32)  # type: ignore[var-annotated]
            depth = (top - _key(z, UNUSED)).to(tl.uint32, bitcast=True)
            weights = token_weights(z, row.max_logit, row.scale) if BY_WEIGHT else 1
            tl.atomic_add(histogram + (depth >> shift), weights, mask=depth <= span, sem="relaxed")


@triton.jit
def _select(
    row: Row,
    count: tl.tensor,
    histogram: tl.tensor,
    target: tl.tensor,
    by_weight: tl.tensor,
    floor: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The largest logit from which up the target is reached, or `floor` if that is larger.

    Each pass narrows the range of keys to one of its buckets, and leaves the histogram zeroed.
    """
    UNUSED: tl.constexpr = 23 - row.logits.dtype.element_ty.fp_mantissa_width
    top = _key(row.max_logit, UNUSED).to(tl.int64)
    span = top - _key(tl.maximum(floor, _LOWEST), UNUSED)
    reached, narrowing, point = True, True, target - 1
    while reached & narrowing:
        length = (span.to(tl.float64).to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1022
        shift = tl.maximum(length - BUCKET_BITS, 0).to(tl.uint32)
        window = (top.to(tl.int32), span.to(tl.uint32), shift)
        if by_weight:
            _fill_histogram(row, count, histogram, window, UNUSED, True, TILE)
        else:
            _fill_histogram(row, count, histogram, window, UNUSED, False, TILE)
        tl.debug_barrier()
        sums = tl.atomic_xchg(histogram + tl.arange(0, BUCKETS), 0, sem="relaxed")
        bucket, point = first_past(sums, point)
        tl.debug_barrier()
        skipped = bucket.to(tl.int64) << shift
        top, span = top - skipped, tl.minimum(span - skipped, ((1 << shift) - 1).to(tl.int64))
        reached, narrowing = bucket < BUCKETS, shift > 0
    return tl.where(reached, tl.maximum(_value(top.to(tl.int32), UNUSED), floor), floor)


@triton.jit
def _mask_groups(row: Row, count: tl.tensor, cutoff: tl.tensor, TILE: tl.constexpr) -> None:
    """Sums the listed groups again, without their logits below `cutoff`."""
    for first in range(0, count, TILE):
        at = first + tl.arange(0, TILE)
        ids = tl.load(row.ids + at, mask=at < count, other=0)
        summaries = sum_groups(row.logits, row.width, ids, at < count, row.scale, cutoff)
        tl.store(row.groups + ids, summaries, mask=at < count)
    tl.debug_barrier()


@triton.jit
def _logit_at(ratio: tl.tensor, max_logit: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """The logit that has `ratio` times the largest probability."""
    return (max_logit.to(tl.float64) + temperature.to(tl.float64) * log(ratio)).to(tl.float32)


@triton.jit
def _top_p_target(top_p: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.ceil(top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def filter_row(
    row: Row,
    settings: tl.tuple,
    best: tl.tensor,
    weights: tl.tensor,
    histogram: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Returns (the cutoff, the listed groups' count, and `add_groups` of what is kept)."""
    temperature, top_k, top_p, min_p = settings
    SHARES: tl.constexpr = weights.shape[0]
    tl.store(histogram + tl.arange(0, BUCKETS), 0)
    least = -INF
    if min_p > 0:
        least = _logit_at(min_p, row.max_logit, temperature)
    by_weight, target, floor = top_k == 0, top_k, least
    if top_k > 0:
        floor = _top_k_bound(row, best, top_k)
    elif top_p < 1:
        total = tl.sum(weights)
        target = _top_p_target(top_p, total)
        floor = tl.maximum(floor, _top_p_bound(row, best, temperature, target, total))
    count = _list_groups(row, tl.cdiv(row.width, GROUP), floor, SHARES)

    # One loop for top-k and top-p, so that the code is there once.
    stages = 1 + ((top_k > 0) & (top_p < 1)).to(tl.int32)
    sum_exp = tl.zeros((), tl.float64)
    for stage in range(stages):
        if stage > 0:
            by_weight, target = True, _top_p_target(top_p, tl.sum(weights))
            floor = tl.maximum(floor, least)
        if target > 0:
            floor = _select(row, count, histogram, target, by_weight, floor, TILE)
        if stage == stages - 1:
            floor = tl.maximum(floor, least)
        _mask_groups(row, count, floor, TILE)
        weights, sum_exp = add_groups(row, count, True, False, SHARES)
    return tl.where(floor == 0, 0.0, floor), count, weights, sum_exp
