"""Log-probabilities and row statistics."""

import math

import torch
from torch import Tensor

from samebits.core.layout import row_batches
from samebits.core.numerics import LOG2E, f32
from samebits.core.numerics.reference import divide, fma
from samebits.logprob.calls import Score, Scores, targets_per_row
from samebits.logprob.contract import MAX_SCALE, MIN_SCALE
from samebits.logprob.reference.elements import capped, log_probability
from samebits.logprob.reference.summary import summarize


def score(call: Score, out: Scores) -> None:
    count = call.logits.shape[:-1].numel()
    if count == 0:
        return
    targets = out.logprob.new_empty((count, 0), dtype=torch.int64)
    if call.targets is not None:
        targets = call.targets.view(count, targets_per_row(call)).long()
    temperature = out.logprob.new_full((count,), call.temperature)
    if call.temperatures is not None:
        temperature = call.temperatures.view(count)
    scored = targets != call.ignore_index
    live, bad = _row_status(call, targets, scored, temperature)
    logprob = out.logprob.view(count, out.logprob.numel() // count)

    for rows, index in row_batches(call.logits):
        z = capped(call.logits[None][index][:, : call.vocab_size], call.softcap)
        state, logsumexp = _state(z, temperature[rows], bad[rows], call.with_stats)
        state = torch.where(live[rows, None], state, 0.0)
        if out.state is not None:
            out.state[rows] = state
        if call.targets is None:
            z = torch.nn.functional.pad(z, (0, logprob.shape[1] - z.shape[1]), value=-math.inf)
            wanted = live[rows, None]
        else:
            z = z.gather(1, targets[rows].clamp(0, call.vocab_size - 1))
            wanted = live[rows, None] & scored[rows]
        logprob[rows] = torch.where(wanted, log_probability(z, state), 0.0)
        stats = (state[:, 3], torch.where(live[rows], logsumexp, 0.0), state[:, 4])
        for output, values in zip(out[1:4], stats, strict=True):
            if output is not None:
                output.view(count)[rows] = values


def _row_status(
    call: Score, targets: Tensor, scored: Tensor, temperature: Tensor
) -> tuple[Tensor, Tensor]:
    """Which rows count, and which have a target or temperature that makes them NaN."""
    live = scored.any(1) | (targets.shape[1] == 0)
    if call.mask is not None:
        live &= call.mask.view(-1)
    usable = (temperature >= f32(MIN_SCALE)) & (temperature <= f32(MAX_SCALE))
    return live, ~usable | (scored & ((targets < 0) | (targets >= call.vocab_size))).any(1)


def _state(z: Tensor, temperature: Tensor, bad: Tensor, with_stats: bool) -> tuple[Tensor, Tensor]:
    """The rows' state and their log-sum-exp."""
    largest, log_sum, *stats = summarize(z, divide(f32(LOG2E), temperature), with_stats)
    inverse_temperature = divide(1.0, temperature)
    state = torch.stack([largest, log_sum, inverse_temperature, *stats], 1)
    state = torch.where((largest.isfinite() & ~bad)[:, None], state, math.nan)
    logsumexp = fma(largest, state[:, 2], log_sum)
    return state, torch.where((largest == -math.inf) & ~bad, -math.inf, logsumexp)
