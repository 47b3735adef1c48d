"""A row's softmax sums, in a form that can be merged in any order with the same bits.

Online softmax rescales a float sum whenever the maximum rises, so its bits depend on the order.
Here each group of 32 logits is summed in float32 relative to an integer exponent K of its own, and
that sum is converted to fixed point. It is added to the int64 bin for K, and integer addition is
associative. A bin spans 16 exponents, and only the top four bins are kept.

The contract calls `sum_exp`, `sum_weighted` and `sum_squared` S, W and Q.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.numerics import LN2
from samebits.core.numerics.reference import exp2_bounded, fma, log, tree_sum
from samebits.logprob.contract import BINS, FIXED_POINT, GROUP, HUGE, LANES, NEAR, UNDERFLOW

_BIN_BITS = (4, 4, 3)  # for each sum, K >> this is its bin: that of the squares follows 2K


class GroupSums(NamedTuple):
    """Each group's exponent K, and its sums in fixed point, scaled by K's offset in its bin."""

    max_logit: Tensor
    exponent: Tensor
    sum_exp: Tensor  # of e = 2^(y - K), for base-2 logits y
    sum_weighted: Tensor | None = None  # of e * (y - the bin's last exponent)
    sum_squared: Tensor | None = None  # of e^2, whose exponent is 2K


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
    return binned(group_sums(grouped(z), scale, with_stats))


def binned(groups: GroupSums) -> Part:
    maxima, exponent, *sums = groups
    max_logit = maxima.amax(1) + 0.0  # turns -0 into +0
    rings = exponent.new_zeros((len(exponent), len(sums), BINS))
    for ring, bits, values in zip(rings.unbind(1), _BIN_BITS, sums, strict=True):
        if values is not None:
            bins = exponent >> bits
            counted = bins > bins.amax(1, keepdim=True) - BINS
            ring.scatter_add_(1, bins & (BINS - 1), values * counted)
    return Part(max_logit, rings * (max_logit < math.inf)[:, None, None])


def merge_parts(parts: Part, scale: Tensor) -> Part:
    """Joins parts along their first dimension: `[parts, rows]`."""
    max_logit = parts.max_logit.amax(0)
    tops = _bin_numbers(group_shift(parts.max_logit, scale)[0])[..., None]
    top = _bin_numbers(group_shift(max_logit, scale)[0])[..., None]
    depth = (tops - torch.arange(BINS, device=top.device)) % BINS + top - tops
    return Part(max_logit, torch.where(depth < BINS, parts.rings, 0).sum(0))


def statistics(part: Part, scale: Tensor, with_stats: bool) -> RowStatistics:
    """`part` must cover the whole row."""
    max_logit = part.max_logit
    # Each sum is divided by the maximum's own term, rounded in the same way, so that a token of
    # probability 1 gets a log-prob of exactly 0.
    max_term = group_sums(grouped(max_logit[:, None]), scale, with_stats)
    slots = (_bin_numbers(max_term.exponent).mT - torch.arange(BINS, device=scale.device)) % BINS
    bins = part.rings.gather(2, slots).double()
    exp_bins, weighted_bins, squared_bins = (each.unbind(1) for each in bins.unbind(1))

    sum_exp, max_term_exp = _total(exp_bins), max_term.sum_exp[:, 0].double()
    ratio = sum_exp / max_term_exp
    log_sum = log(ratio)
    if max_term.sum_weighted is None or max_term.sum_squared is None:
        zeros = torch.zeros_like(max_logit)
        return RowStatistics(max_logit, log_sum.float(), zeros, zeros)

    sum_weighted = _total([weighted_bins[n] - 16.0 * n * exp_bins[n] for n in range(BINS)])
    mean_log2_gap = sum_weighted / sum_exp - max_term.sum_weighted[:, 0].double() / max_term_exp
    entropy = (log_sum - mean_log2_gap * LN2).clamp(min=0.0)
    squared_ratio = _total(squared_bins) / max_term.sum_squared[:, 0].double()
    sum_p_squared = (squared_ratio / (ratio * ratio)).clamp(max=1.0)
    return RowStatistics(max_logit, log_sum.float(), entropy.float(), sum_p_squared.float())


def _bin_numbers(exponent: Tensor) -> Tensor:
    """`[..., 3]`: the bin of each of a group's sums."""
    return torch.stack([exponent >> bits for bits in _BIN_BITS], -1)


def grouped(z: Tensor) -> Tensor:
    padding = -z.shape[1] % GROUP if z.shape[1] else GROUP
    z = torch.nn.functional.pad(z, (0, padding), value=-math.inf) if padding else z
    return z.unflatten(1, (-1, GROUP))


def group_shift(max_logit: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(K, pivot, offset) of a group, such that `y - K = (z - pivot) * scale + offset`."""
    y = max_logit.double() * scale.double()  # exact
    whole = y.round()
    near = whole.abs() < NEAR
    if near.is_cpu and near.all():  # a GPU would have to wait for the answer
        return whole.long(), torch.zeros_like(max_logit), whole.neg().float()
    huge = y.abs() >= HUGE
    # From 2^32 on, distinct logits are so far apart that only ties with the maximum count. Any K
    # will do that keeps their order and puts them more than four bins apart.
    rank = HUGE + 128 * max_logit.abs().view(torch.int32).long()
    exponent = torch.where(huge, torch.where(y < 0, -rank, rank), whole.clamp(-HUGE, HUGE).long())
    offset = torch.where(near, -whole, torch.where(huge, 0.0, y - whole))
    return exponent, torch.where(near, 0.0, max_logit), offset.float()


def group_sums(groups: Tensor, scale: Tensor, with_stats: bool) -> GroupSums:
    max_logit = groups.amax(2).nan_to_num(math.inf, math.inf, -math.inf)
    exponent, pivot, offset = group_shift(max_logit, scale[:, None])
    d = fma(groups - pivot[..., None], scale[:, None, None], offset[..., None])
    d = d.clamp_(min=UNDERFLOW).unflatten(2, (-1, LANES))
    e, finite = exp2_bounded(d), max_logit.abs() < math.inf

    def fixed(total: Tensor) -> Tensor:
        return torch.where(finite, total * FIXED_POINT, 0.0).round().long()

    lanes = functools.reduce(torch.add, e.unbind(2))
    sum_exp, bin_offset = fixed(tree_sum(lanes)), exponent & 15
    if not with_stats:
        return GroupSums(max_logit, exponent, sum_exp << bin_offset)
    sum_weighted = fixed(_dot(e, d)) + (bin_offset - 15) * sum_exp
    sum_squared = fixed(_dot(e, e)) << (2 * bin_offset & 15)
    return GroupSums(
        max_logit, exponent, sum_exp << bin_offset, sum_weighted << bin_offset, sum_squared
    )


def _dot(a: Tensor, b: Tensor) -> Tensor:
    lanes = a[:, :, 0] * b[:, :, 0]
    for step in range(1, GROUP // LANES):
        lanes = fma(a[:, :, step], b[:, :, step], lanes)
    return tree_sum(lanes)


def _total(bins: Sequence[Tensor]) -> Tensor:
    """Joins float64 bins, given from the top one down."""
    total = bins[-1]
    for higher in reversed(bins[:-1]):
        total = total * 2.0**-16 + higher
    return total
