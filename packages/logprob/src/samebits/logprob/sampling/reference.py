"""The contract in PyTorch, for any device.

Probabilities become integer weights, whose sums have no order. One random number picks a group of
32 logits by the running sum of the groups' weights, and another picks a token inside it. The
groups' sums are those that `selected_logprob` needs anyway, so drawing adds no work for each logit.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import row_batches
from samebits.core.numerics import LOG2E, f32
from samebits.core.numerics.reference import divide, exp2_bounded, fma, log
from samebits.logprob.contract import GROUP, UNDERFLOW
from samebits.logprob.reference.elements import log_probability
from samebits.logprob.reference.summary import binned, group_shift, group_sums, grouped, statistics
from samebits.logprob.sampling.calls import Draw, Drawn
from samebits.logprob.sampling.checks import is_probability, is_temperature
from samebits.logprob.sampling.contract import NO_TOKEN, SUM_BITS, WEIGHT_BITS
from samebits.logprob.sampling.philox import uniforms


class Options(NamedTuple):
    """One value a row. A greedy or invalid row has temperature 1 and no filter."""

    valid: Tensor
    greedy: Tensor
    temperature: Tensor
    scale: Tensor  # log2(e) / temperature
    top_k: Tensor  # 0 for none
    top_p: Tensor
    min_p: Tensor
    group_uniform: Tensor
    token_uniform: Tensor


class Distribution(NamedTuple):
    groups: Tensor  # the logits, `[rows, groups, 32]`
    weights: Tensor  # of the groups
    state: Tensor  # for `log_probability`


def draw(call: Draw, out: Drawn) -> None:
    if call.logits.numel() == 0:
        return
    all_options = _options(call)
    for rows, index in row_batches(call.logits):
        options = Options(*(field[rows] for field in all_options))
        z = call.logits[None][index].float()
        valid = options.valid & z.amax(1).isfinite()
        z = torch.where(valid[:, None], z, 0.0)
        whole = _distribution(z, options)
        cutoff, kept = _filtered(call, z, whole, options)
        tokens = torch.where(options.greedy, z.argmax(1), _drawn(kept, options))
        logit = z.gather(1, tokens[:, None])
        results = (*(log_probability(logit, each.state)[:, 0] for each in (whole, kept)), cutoff)
        out.tokens.view(-1)[rows] = torch.where(valid, tokens, NO_TOKEN)
        for output, values in zip(out[1:], results, strict=True):
            output.view(-1)[rows] = torch.where(valid, values, math.nan)


def _options(call: Draw) -> Options:
    seeds = call.seeds.view(-1).long()

    def by_row(values: Tensor | None, number: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full_like(seeds, number, dtype=dtype) if values is None else values.view(-1)

    temperature = by_row(call.temperatures, call.temperature)
    top_k = by_row(call.top_ks, call.top_k, torch.int64).long()
    top_p, min_p = by_row(call.top_ps, call.top_p), by_row(call.min_ps, call.min_p)
    valid = is_temperature(temperature) & is_probability(top_p) & is_probability(min_p)
    greedy = temperature == 0
    random = valid & ~greedy
    temperature = torch.where(random, temperature, 1.0)
    return Options(
        valid,
        greedy,
        temperature,
        divide(f32(LOG2E), temperature),
        torch.where(random & (top_k > 0) & (top_k < call.logits.shape[-1]), top_k, 0),
        torch.where(random, top_p, 1.0),
        torch.where(random, min_p, 0.0),
        *uniforms(seeds, by_row(call.positions, call.position, torch.int64).long()),
    )


def _distribution(z: Tensor, options: Options) -> Distribution:
    groups = grouped(z)
    sums = group_sums(groups, options.scale, with_stats=False)
    part = binned(sums)
    max_logit, log_sum, *_ = statistics(part, options.scale, with_stats=False)
    gap = (sums.exponent.amax(1, keepdim=True) - sums.exponent).clamp(max=63)
    doubled = (sums.sum_exp >> (sums.exponent & 15)) << (WEIGHT_BITS - SUM_BITS + 1)
    state = torch.stack([max_logit, log_sum, divide(1.0, options.temperature)], 1)
    return Distribution(groups, ((doubled >> gap) + 1) >> 1, state)


def _filtered(
    call: Draw, z: Tensor, whole: Distribution, options: Options
) -> tuple[Tensor, Distribution]:
    """Each row's cutoff, and the distribution of the logits from there up."""
    max_logit = whole.state[:, 0]
    cutoff, kept = torch.full_like(max_logit, -math.inf), whole
    if not call.filtered:
        return cutoff, kept

    def above(cutoff: Tensor) -> Distribution:
        return _distribution(z.masked_fill(z < cutoff[:, None], -math.inf), options)

    has_top_k = call.top_ks is not None or 0 < call.top_k < z.shape[1]
    has_top_p = call.top_ps is not None or call.top_p < 1
    if has_top_k or has_top_p:
        ranked = z.topk(call.top_k if has_top_k and call.top_ks is None else z.shape[1]).values
    if has_top_k:
        kth = ranked.gather(1, (options.top_k[:, None] - 1).clamp(min=0))[:, 0]
        cutoff = torch.where(options.top_k > 0, kth, cutoff)
    if has_top_p:
        total = (above(cutoff) if has_top_k else whole).weights.sum(1)
        target = (options.top_p.double() * total.double()).ceil().long()
        short = _weights(ranked, max_logit, options.scale).cumsum(1) < target[:, None]
        enough = ranked.masked_fill(short, -math.inf).amax(1)
        cutoff = torch.where(options.top_p < 1, cutoff.maximum(enough), cutoff)
    least = max_logit.double() + options.temperature.double() * log(options.min_p)
    cutoff = cutoff.maximum(least.float()) + 0.0  # turns -0 into +0
    return cutoff, above(cutoff)


def _weights(z: Tensor, max_logit: Tensor, scale: Tensor) -> Tensor:
    """Of tokens `[rows, n]`, in a unit that `max_logit` sets."""
    _, pivot, offset = group_shift(max_logit, scale)
    d = fma(z - pivot[:, None], scale[:, None], offset[:, None]).clamp(min=UNDERFLOW)
    return (exp2_bounded(d) * 2.0**WEIGHT_BITS).round().long()


def _drawn(distribution: Distribution, options: Options) -> Tensor:
    group = _pick(distribution.weights, options.group_uniform)
    z = distribution.groups.gather(1, group[:, None, None].expand(-1, 1, GROUP))[:, 0]
    return group * GROUP + _pick(_weights(z, z.amax(1), options.scale), options.token_uniform)


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """The first index whose running sum passes `uniform` times the total. Its weight isn't 0."""
    sums = weights.cumsum(1)
    return (sums <= (uniform * sums[:, -1].double()).long()[:, None]).sum(1)
