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
    live: Tensor  # neither masked nor wholly ignored
    usable: Tensor  # the temperature is in range

    def bad(self, vocab_size: int | Tensor) -> Tensor:
        """The rows whose target or temperature makes them NaN."""
        outside = (self.targets < 0) | (self.targets >= vocab_size)
        return ~self.usable | (self.scored & outside).any(1)

    def of(self, rows: slice) -> "RowOptions":
        return RowOptions(*(field[rows] for field in self))


def score(call: Score, out: Scores) -> None:
    if call.logits.numel() == 0:
        return
    all_options = row_options(call)
    for rows, index in row_batches(call.logits):
        options = all_options.of(rows)
        z = capped(call.logits[None][index][:, : call.vocab_size], call.softcap)
        part = sum_groups(z, options.scale, call.with_stats)
        if call.targets is None:
            z = torch.nn.functional.pad(z, (0, call.logits.shape[-1] - z.shape[1]), value=-math.inf)
        else:
            z = z.gather(1, options.targets.clamp(0, call.vocab_size - 1))
        write_scores(call, out, rows, options, options.bad(call.vocab_size), part, z)


def row_options(call: Score) -> RowOptions:
    count = call.logits.shape[:-1].numel()
    targets = call.logits.new_empty((count, 0), dtype=torch.int64)
    if call.targets is not None:
        targets = call.targets.view(count, targets_per_row(call)).long()
    temperature = call.logits.new_full((count,), call.temperature, dtype=torch.float32)
    if call.temperatures is not None:
        temperature = call.temperatures.view(count)
    scored = targets != call.ignore_index
    live = scored.any(1) | (targets.shape[1] == 0)
    if call.mask is not None:
        live &= call.mask.view(-1)
    usable = (temperature >= f32(MIN_SCALE)) & (temperature <= f32(MAX_SCALE))
    return RowOptions(targets, scored, temperature, divide(f32(LOG2E), temperature), live, usable)


def write_scores(
    call: Score, out: Scores, rows: slice, options: RowOptions, bad: Tensor, part: Part, z: Tensor
) -> None:
    """`part` holds the whole of each of `rows`, and `z` the capped logits that are asked for."""
    count, live = call.logits.shape[:-1].numel(), options.live
    largest, log_sum, *stats = statistics(part, options.scale, call.with_stats)
    state = torch.stack([largest, log_sum, divide(1.0, options.temperature), *stats], 1)
    state = torch.where((largest.isfinite() & ~bad)[:, None], state, math.nan)
    logsumexp = fma(largest, state[:, 2], log_sum)
    logsumexp = torch.where((largest == -math.inf) & ~bad, -math.inf, logsumexp)
    state = torch.where(live[:, None], state, 0.0)

    if out.state is not None:
        out.state[rows] = state
    wanted = live[:, None] if call.targets is None else live[:, None] & options.scored
    out.logprob.view(count, z.shape[1])[rows] = torch.where(wanted, log_probability(z, state), 0.0)
    results = (state[:, 3], torch.where(live, logsumexp, 0.0), state[:, 4])
    for output, values in zip(out[1:4], results, strict=True):
        if output is not None:
            output.view(count)[rows] = values
