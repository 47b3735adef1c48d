"""Sums a row's exponentials as integers, so that no order of its groups changes a bit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.numerics import LN2
from samebits.core.numerics.reference import exp2_bounded, fma, log, tree_sum
from samebits.logprob.contract import BINS, FIXED_POINT, GROUP, HUGE, LANES, NEAR, UNDERFLOW


class Terms(NamedTuple):
    """Each group's exponent K, and its sums in fixed point, shifted to their place in a bin."""

    exponent: Tensor
    mass: Tensor  # of e = 2^(y - K), for base-2 logits y
    moment: Tensor  # of e * (y - the bin's last exponent)
    square: Tensor  # of e^2, whose exponent is 2K


class Summary(NamedTuple):
    largest: Tensor  # +inf if the row has a NaN
    log_sum: Tensor
    entropy: Tensor
    sum_p_squared: Tensor


class Part(NamedTuple):
    """The sums over some groups of a row. Slot `b % 4` of a ring holds bin b."""

    largest: Tensor  # +inf if there is a NaN
    rings: Tensor  # `[..., 3, 4]`: mass, moment and square; 0 unless `largest` is finite


def sum_groups(z: Tensor, scale: Tensor, with_stats: bool) -> Part:
    """For capped logits `[rows, n]` and `scale = log2(e) / temperature`, `[rows]`."""
    groups = _grouped(torch.where(z.isnan(), math.inf, z))
    largest = groups.amax((1, 2)) + 0.0  # of two zeros, +0
    exponent, *sums = _group_terms(groups, scale, with_stats)
    bins = _bin_numbers(exponent)
    top = _bin_numbers(_anchor(largest, scale)[0])[:, None]
    counted = (top - bins < BINS) & largest.isfinite()[:, None, None]
    rings = bins.new_zeros((len(z), BINS, 3))
    rings.scatter_add_(1, bins % BINS, torch.where(counted, torch.stack(sums, -1), 0))
    return Part(largest, rings.mT)


def merge_parts(parts: Part, scale: Tensor) -> Part:
    """Joins parts along their first dimension: `[parts, rows]`."""
    largest = parts.largest.amax(0)
    tops, top = (_bin_numbers(_anchor(x, scale)[0])[..., None] for x in (parts.largest, largest))
    age = (tops - torch.arange(BINS, device=top.device)) % BINS + top - tops
    return Part(largest, torch.where(age < BINS, parts.rings, 0).sum(0))


def statistics(part: Part, scale: Tensor, with_stats: bool) -> Summary:
    """For the part that holds a whole row."""
    largest = part.largest
    # All is measured against the largest logit's own term, so a certain token gets exactly 0.
    own = _group_terms(_grouped(largest[:, None]), scale, with_stats)
    slots = (_bin_numbers(own.exponent).mT - torch.arange(BINS, device=scale.device)) % BINS
    masses, moments, squares = (x.unbind(1) for x in part.rings.gather(2, slots).double().unbind(1))

    mass, own_mass = _total(masses), own.mass[:, 0].double()
    ratio = mass / own_mass
    log_sum = log(ratio)
    if not with_stats:
        zeros = torch.zeros_like(largest)
        return Summary(largest, log_sum.float(), zeros, zeros)

    moment = _total([moments[n] - 16.0 * n * masses[n] for n in range(BINS)])
    mean_gap = moment / mass - own.moment[:, 0].double() / own_mass
    entropy = (log_sum - mean_gap * LN2).clamp(min=0.0)
    sum_p_squared = (_total(squares) / own.square[:, 0].double() / (ratio * ratio)).clamp(max=1.0)
    return Summary(largest, log_sum.float(), entropy.float(), sum_p_squared.float())


def _bin_numbers(exponent: Tensor) -> Tensor:
    """`[..., 3]`: where a group's mass, moment and square go."""
    return torch.stack([exponent >> 4, exponent >> 4, exponent >> 3], -1)


def _grouped(z: Tensor) -> Tensor:
    padding = -z.shape[1] % GROUP if z.shape[1] else GROUP
    return torch.nn.functional.pad(z, (0, padding), value=-math.inf).unflatten(1, (-1, GROUP))


def _anchor(largest: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(K, pivot, offset) of a group, such that `y - K = (z - pivot) * scale + offset`."""
    y = largest.double() * scale.double()  # exact
    whole = y.round()
    near, huge = whole.abs() < NEAR, y.abs() >= HUGE
    # A huge group only ever meets its ties, so any K that keeps the order and the distance will do.
    rank = HUGE + 128 * largest.abs().view(torch.int32).long()
    exponent = torch.where(huge, torch.where(y < 0, -rank, rank), whole.clamp(-HUGE, HUGE).long())
    offset = torch.where(near, -whole, torch.where(huge, 0.0, y - whole))
    return exponent, torch.where(near, 0.0, largest), offset.float()


def _group_terms(groups: Tensor, scale: Tensor, with_stats: bool) -> Terms:
    largest = groups.amax(2)
    exponent, pivot, offset = _anchor(largest, scale[:, None])
    d = fma(groups - pivot[..., None], scale[:, None, None], offset[..., None])
    d = torch.where(largest.isfinite()[..., None], d.clamp(min=UNDERFLOW), UNDERFLOW)
    d = d.unflatten(2, (-1, LANES))
    e = exp2_bounded(d)

    masses = e[:, :, 0]
    for step in range(1, GROUP // LANES):
        masses = masses + e[:, :, step]
    mass, place = _fixed(tree_sum(masses)), exponent & 15
    if not with_stats:
        zeros = torch.zeros_like(mass)
        return Terms(exponent, mass << place, zeros, zeros)
    moment = _fixed(_dot(e, d)) + (place - 15) * mass
    return Terms(exponent, mass << place, moment << place, _fixed(_dot(e, e)) << (2 * place & 15))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    lanes = a[:, :, 0] * b[:, :, 0]
    for step in range(1, GROUP // LANES):
        lanes = fma(a[:, :, step], b[:, :, step], lanes)
    return tree_sum(lanes)


def _fixed(value: Tensor) -> Tensor:
    return (value * FIXED_POINT).round().long()


def _total(bins: Sequence[Tensor]) -> Tensor:
    """Of float64 bins, the top one first."""
    total = bins[-1]
    for newer in reversed(bins[:-1]):
        total = total * 2.0**-16 + newer
    return total
