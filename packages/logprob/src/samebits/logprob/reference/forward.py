"""Log-probabilities and row statistics."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import row_batches
from samebits.core.numerics import LOG2E, f32
from samebits.core.numerics.reference import divide, fma
from samebits.logprob.calls import Score, Scores, targets_per_row
from samebits.logprob.contract import MAX_SCALE, MIN_SCALE
from samebits.logprob.reference.elements import capped, log_probability
from samebits.logprob.reference.summary import Part, statistics, sum_groups


class RowOptions(NamedTuple):
    targets: Tensor  # `[rows, K]`
    scored: Tensor  # the targets that aren't ignored
    temperature: Tensor
    scale: Tensor  # log2(e) / temperature
    active: Tensor  # not masked, and not all of its targets are ignored
    temperature_ok: Tensor

    def invalid(self, vocab_size: int | Tensor) -> Tensor:
        """The rows whose target or temperature makes them NaN."""
        outside = (self.targets < 0) | (self.targets >= vocab_size)
        return ~self.temperature_ok | (self.scored & outside).any(1)

    def select(self, rows: slice) -> "RowOptions":
        return RowOptions(*(field[rows] for field in self))


def score(call: Score, out: Scores) -> None:
    if call.logits.numel() == 0:
        return
    all_options = row_options(call)
    for rows, index in row_batches(call.logits):
        options = all_options.select(rows)
        z = capped(call.logits[None][index][:, : call.vocab_size], call.softcap)
        part = sum_groups(z, options.scale, call.with_stats)
        if call.targets is None:
            z = torch.nn.functional.pad(z, (0, call.logits.shape[-1] - z.shape[1]), value=-math.inf)
        else:
            z = z.gather(1, options.targets.clamp(0, call.vocab_size - 1))
        write_scores(call, out, rows, options, options.invalid(call.vocab_size), part, z)


def row_options(call: Score) -> RowOptions:
    count = call.logits.shape[:-1].numel()
    targets = call.logits.new_empty((count, 0), dtype=torch.int64)
    if call.targets is not None:
        targets = call.targets.view(count, targets_per_row(call)).long()
    temperature = call.logits.new_full((count,), call.temperature, dtype=torch.float32)
    if call.temperatures is not None:
        temperature = call.temperatures.view(count)
    scored = targets != call.ignore_index
    active = scored.any(1) | (targets.shape[1] == 0)
    if call.mask is not None:
        active &= call.mask.view(-1)
    temperature_ok = (temperature >= f32(MIN_SCALE)) & (temperature <= f32(MAX_SCALE))
    scale = divide(f32(LOG2E), temperature)
    return RowOptions(targets, scored, temperature, scale, active, temperature_ok)


def write_scores(
    call: Score,
    out: Scores,
    rows: slice,
    options: RowOptions,
    invalid: Tensor,
    part: Part,
    z: Tensor,
) -> None:
    """`part` covers each of `rows` whole. `z` holds the capped logits whose log-probs to store."""
    count, active = call.logits.shape[:-1].numel(), options.active
    max_logit, log_sum, *stats = statistics(part, options.scale, call.with_stats)
    state = torch.stack([max_logit, log_sum, divide(1.0, options.temperature), *stats], 1)
    state = torch.where((max_logit.isfinite() & ~invalid)[:, None], state, math.nan)
    logsumexp = fma(max_logit, state[:, 2], log_sum)
    logsumexp = torch.where((max_logit == -math.inf) & ~invalid, -math.inf, logsumexp)
    state = torch.where(active[:, None], state, 0.0)

    if out.state is not None:
        out.state[rows] = state
    scored = active[:, None] if call.targets is None else active[:, None] & options.scored
    out.logprob.view(count, z.shape[1])[rows] = torch.where(scored, log_probability(z, state), 0.0)
    results = (state[:, 3], torch.where(active, logsumexp, 0.0), state[:, 4])
    for output, values in zip(out[1:4], results, strict=True):
        if output is not None:
            output.view(count)[rows] = values
