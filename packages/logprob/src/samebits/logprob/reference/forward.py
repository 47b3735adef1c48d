"""Log-probabilities and row statistics."""

import math
from collections.abc import Iterator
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
    options, parts, target_logits = row_options(call), [], []
    for rows, z in _capped_batches(call):
        parts.append(sum_groups(z, options.scale[rows], call.with_stats))
        target_logits.append(z.gather(1, options.targets[rows].clamp(0, call.vocab_size - 1)))
    part = Part(*map(torch.cat, zip(*parts, strict=True)))
    state = write_state(call, out, options, options.invalid(call.vocab_size), part)
    if call.targets is not None:
        write_targets(out, options, state, torch.cat(target_logits))
        return
    width = call.logits.shape[-1]
    for rows, z in _capped_batches(call):
        z = torch.nn.functional.pad(z, (0, width - call.vocab_size), value=-math.inf)
        logprob = log_probability(z, state[rows])
        out.logprob.view(-1, width)[rows] = torch.where(options.active[rows, None], logprob, 0.0)


def _capped_batches(call: Score) -> Iterator[tuple[slice, Tensor]]:
    for rows, index in row_batches(call.logits):
        yield rows, capped(call.logits[None][index][:, : call.vocab_size], call.softcap)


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


def write_state(
    call: Score, out: Scores, options: RowOptions, invalid: Tensor, part: Part
) -> Tensor:
    """Stores the rows' statistics, and returns their states. `part` covers each row whole."""
    active = options.active
    max_logit, log_sum, *stats = statistics(part, options.scale, call.with_stats)
    state = torch.stack([max_logit, log_sum, divide(1.0, options.temperature), *stats], 1)
    state = torch.where((max_logit.isfinite() & ~invalid)[:, None], state, math.nan)
    logsumexp = fma(max_logit, state[:, 2], log_sum)
    logsumexp = torch.where((max_logit == -math.inf) & ~invalid, -math.inf, logsumexp)
    state = torch.where(active[:, None], state, 0.0)

    if out.state is not None:
        out.state.copy_(state)
    results = (state[:, 3], torch.where(active, logsumexp, 0.0), state[:, 4])
    for output, values in zip(out[1:4], results, strict=True):
        if output is not None:
            output.view(-1).copy_(values)
    return state


def write_targets(out: Scores, options: RowOptions, state: Tensor, z: Tensor) -> None:
    """`z` holds the targets' capped logits."""
    scored = options.active[:, None] & options.scored
    out.logprob.view(z.shape).copy_(torch.where(scored, log_probability(z, state), 0.0))
