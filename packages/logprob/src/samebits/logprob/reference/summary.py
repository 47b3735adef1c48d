"""A row's softmax sums, in a form that can be merged in any order with the same bits.

Online softmax rescales a float sum whenever the maximum rises, so its bits depend on the order.
Here each group of 32 logits is summed in float32 relative to an integer exponent K of its own, and
that sum is converted to fixed point. It is added to the int64 bin for K, and integer addition is
associative. A bin spans 16 exponents, and only the top four bins are kept.

The contract calls `sum_exp`, `sum_weighted` and `sum_squared` S, W and Q.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.numerics import LN2
from samebits.core.numerics.reference import exp2_bounded, fma, log, tree_sum
from samebits.logprob.contract import BINS, FIXED_POINT, GROUP, HUGE, LANES, NEAR, UNDERFLOW


class GroupSums(NamedTuple):
    """Each group's exponent K, and its sums in fixed point, scaled by K's offset in its bin."""

    exponent: Tensor
    sum_exp: Tensor  # of e = 2^(y - K), for base-2 logits y
    sum_weighted: Tensor  # of e * (y - the bin's last exponent)
    sum_squared: Tensor  # of e^2, whose exponent is 2K


class RowStatistics(NamedTuple):
    max_logit: Tensor  # +inf if the row has a NaN
    log_sum: Tensor
    entropy: Tensor
    sum_p_squared: Tensor


class Part(NamedTuple):
    """The sums over some groups of a row. Each is a ring buffer, with bin b in slot `b % 4`."""

    max_logit: Tensor  # +inf if there is a NaN
    rings: Tensor  # `[..., 3 sums, 4 bins]`; 0 unless `max_logit` is finite


def sum_groups(z: Tensor, scale: Tensor, with_stats: bool) -> Part:
    """For capped logits `[rows, n]` and `scale = log2(e) / temperature`, `[rows]`."""
    groups = _grouped(torch.where(z.isnan(), math.inf, z))
    max_logit = groups.amax((1, 2)) + 0.0  # turns -0 into +0
    exponent, *sums = _group_sums(groups, scale, with_stats)
    bins = _bin_numbers(exponent)
    top = _bin_numbers(_group_shift(max_logit, scale)[0])[:, None]
    counted = (top - bins < BINS) & max_logit.isfinite()[:, None, None]
    rings = bins.new_zeros((len(z), BINS, 3))
    rings.scatter_add_(1, bins % BINS, torch.where(counted, torch.stack(sums, -1), 0))
    return Part(max_logit, rings.mT)


def merge_parts(parts: Part, scale: Tensor) -> Part:
    """Joins parts along their first dimension: `[parts, rows]`."""
    max_logit = parts.max_logit.amax(0)
    tops = _bin_numbers(_group_shift(parts.max_logit, scale)[0])[..., None]
    top = _bin_numbers(_group_shift(max_logit, scale)[0])[..., None]
    depth = (tops - torch.arange(BINS, device=top.device)) % BINS + top - tops
    return Part(max_logit, torch.where(depth < BINS, parts.rings, 0).sum(0))


def statistics(part: Part, scale: Tensor, with_stats: bool) -> RowStatistics:
    """`part` must cover the whole row."""
    max_logit = part.max_logit
    # Each sum is divided by the maximum's own term, rounded in the same way, so that a token of
    # probability 1 gets a log-prob of exactly 0.
    max_term = _group_sums(_grouped(max_logit[:, None]), scale, with_stats)
    slots = (_bin_numbers(max_term.exponent).mT - torch.arange(BINS, device=scale.device)) % BINS
    bins = part.rings.gather(2, slots).double()
    exp_bins, weighted_bins, squared_bins = (each.unbind(1) for each in bins.unbind(1))

    sum_exp, max_term_exp = _total(exp_bins), max_term.sum_exp[:, 0].double()
    ratio = sum_exp / max_term_exp
    log_sum = log(ratio)
    if not with_stats:
        zeros = torch.zeros_like(max_logit)
        return RowStatistics(max_logit, log_sum.float(), zeros, zeros)

    sum_weighted = _total([weighted_bins[n] - 16.0 * n * exp_bins[n] for n in range(BINS)])
    mean_log2_gap = sum_weighted / sum_exp - max_term.sum_weighted[:, 0].double() / max_term_exp
    entropy = (log_sum - mean_log2_gap * LN2).clamp(min=0.0)
    squared_ratio = _total(squared_bins) / max_term.sum_squared[:, 0].double()
    sum_p_squared = (squared_ratio / (ratio * ratio)).clamp(max=1.0)
    return RowStatistics(max_logit, log_sum.float(), entropy.float(), sum_p_squared.float())


def _bin_numbers(exponent: Tensor) -> Tensor:
    """`[..., 3]`: the bin of each of a group's sums. That of the squares follows 2K."""
    return torch.stack([exponent >> 4, exponent >> 4, exponent >> 3], -1)


def _grouped(z: Tensor) -> Tensor:
    padding = -z.shape[1] % GROUP if z.shape[1] else GROUP
    return torch.nn.functional.pad(z, (0, padding), value=-math.inf).unflatten(1, (-1, GROUP))


def _group_shift(max_logit: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(K, pivot, offset) of a group, such that `y - K = (z - pivot) * scale + offset`."""
    y = max_logit.double() * scale.double()  # exact
    whole = y.round()
    near, huge = whole.abs() < NEAR, y.abs() >= HUGE
    # From 2^32 on, distinct logits are so far apart that only ties with the maximum count. Any K
    # will do that keeps their order and puts them more than four bins apart.
    rank = HUGE + 128 * max_logit.abs().view(torch.int32).long()
    exponent = torch.where(huge, torch.where(y < 0, -rank, rank), whole.clamp(-HUGE, HUGE).long())
    offset = torch.where(near, -whole, torch.where(huge, 0.0, y - whole))
    return exponent, torch.where(near, 0.0, max_logit), offset.float()


def _group_sums(groups: Tensor, scale: Tensor, with_stats: bool) -> GroupSums:
    max_logit = groups.amax(2)
    exponent, pivot, offset = _group_shift(max_logit, scale[:, None])
    d = fma(groups - pivot[..., None], scale[:, None, None], offset[..., None])
    d = torch.where(max_logit.isfinite()[..., None], d.clamp(min=UNDERFLOW), UNDERFLOW)
    d = d.unflatten(2, (-1, LANES))
    e = exp2_bounded(d)

    lanes = e[:, :, 0]
    for step in range(1, GROUP // LANES):
        lanes = lanes + e[:, :, step]
    sum_exp, bin_offset = _fixed(tree_sum(lanes)), exponent & 15
    if not with_stats:
        zeros = torch.zeros_like(sum_exp)
        return GroupSums(exponent, sum_exp << bin_offset, zeros, zeros)
    sum_weighted = _fixed(_dot(e, d)) + (bin_offset - 15) * sum_exp
    sum_squared = _fixed(_dot(e, e)) << (2 * bin_offset & 15)
    return GroupSums(exponent, sum_exp << bin_offset, sum_weighted << bin_offset, sum_squared)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    lanes = a[:, :, 0] * b[:, :, 0]
    for step in range(1, GROUP // LANES):
        lanes = fma(a[:, :, step], b[:, :, step], lanes)
    return tree_sum(lanes)


def _fixed(value: Tensor) -> Tensor:
    return (value * FIXED_POINT).round().long()


def _total(bins: Sequence[Tensor]) -> Tensor:
    """Joins float64 bins, given from the top one down."""
    total = bins[-1]
    for higher in reversed(bins[:-1]):
        total = total * 2.0**-16 + higher
    return total
