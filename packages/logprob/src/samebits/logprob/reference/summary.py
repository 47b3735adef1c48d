"""Sums a row's exponentials as integers, so that no order of its groups changes a bit."""

import math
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


def summarize(z: Tensor, scale: Tensor, with_stats: bool) -> Summary:
    """For capped logits `[rows, V]` and `scale = log2(e) / temperature`, `[rows]`."""
    groups = _grouped(torch.where(z.isnan(), math.inf, z))
    largest = groups.amax((1, 2)) + 0.0  # of two zeros, +0
    terms = _group_terms(groups, scale, with_stats)
    # All is measured against the largest logit's own term, so a certain token gets exactly 0.
    own = _group_terms(_grouped(largest[:, None]), scale, with_stats)

    age = (own.exponent >> 4) - (terms.exponent >> 4)
    masses = _bins(terms.mass, age)
    mass, own_mass = _total(masses), own.mass[:, 0].double()
    ratio = mass / own_mass
    log_sum = log(ratio)
    if not with_stats:
        zeros = torch.zeros_like(largest)
        return Summary(largest, log_sum.float(), zeros, zeros)

    moments = _bins(terms.moment, age)
    moment = _total([moments[n] - 16.0 * n * masses[n] for n in range(BINS)])
    mean_gap = moment / mass - own.moment[:, 0].double() / own_mass
    entropy = (log_sum - mean_gap * LN2).clamp(min=0.0)
    square = _total(_bins(terms.square, (own.exponent >> 3) - (terms.exponent >> 3)))
    sum_p_squared = (square / own.square[:, 0].double() / (ratio * ratio)).clamp(max=1.0)
    return Summary(largest, log_sum.float(), entropy.float(), sum_p_squared.float())


def _grouped(z: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(z, (0, -z.shape[1] % GROUP), value=-math.inf)
    return padded.unflatten(1, (-1, GROUP))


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


def _bins(values: Tensor, age: Tensor) -> list[Tensor]:
    """The top bins' exact sums, newest first, each then rounded to float64."""
    return [torch.where(age == n, values, 0).sum(1).double() for n in range(BINS)]


def _total(bins: list[Tensor]) -> Tensor:
    total = bins[-1]
    for newer in reversed(bins[:-1]):
        total = total * 2.0**-16 + newer
    return total
