"""The gradient of the logits, recomputed from each row's state."""

import math

import torch
from torch import Tensor

from samebits.core.layout import row_batches
from samebits.core.numerics import LN2, LOG2E, f32
from samebits.core.numerics.reference import exp2_bounded, fma, tree_sum
from samebits.logprob.calls import LogitsGrad, ScoreGrad, targets_per_row
from samebits.logprob.contract import GRADIENT_LANES, UNDERFLOW
from samebits.logprob.reference.elements import capped, inverse, log_probability


def score_backward(call: ScoreGrad, out: LogitsGrad) -> None:
    if len(call.state) == 0:
        return
    padding = call.logits.shape[-1] - call.vocab_size
    for rows, index in row_batches(call.logits):
        z = capped(call.logits[None][index][:, : call.vocab_size], call.softcap)
        state = call.state[rows]
        inverse_temperature = state[:, 2, None]
        direct, direct_sum = _direct_gradient(call, z, rows, index)
        constant, log2_p_coeff, p_coeff = _coefficients(call, rows, direct_sum)

        log2_p = _at_least(log_probability(z, state).mul_(f32(LOG2E)), UNDERFLOW)
        p = exp2_bounded(log2_p)
        factor = fma(p_coeff, p, fma(log2_p_coeff, log2_p, constant))
        grad = fma(p, factor, direct.mul_(inverse_temperature))
        if call.softcap is not None:
            tanh = z * inverse(call.softcap)
            grad = grad * _at_least(fma(-tanh, tanh, 1.0), 0.0)
        grad = grad.masked_fill_(inverse_temperature == 0, 0.0).to(out.logits.dtype)
        out.logits[None][index] = torch.nn.functional.pad(grad, (0, padding)) if padding else grad


def _at_least(x: Tensor, low: float) -> Tensor:
    """`fmax`, in place. A CPU runs that ten times slower."""
    return x.clamp_(min=low).nan_to_num_(low, math.inf)


def _direct_gradient(
    call: ScoreGrad, z: Tensor, rows: slice, index: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    """The upstream gradient of each column's own log-prob, and each row's sum of those."""
    direct = torch.zeros_like(z)
    total = z.new_zeros(len(z), 1)
    if call.grad_logprob is None:
        return direct, total
    if call.targets is None:
        direct += call.grad_logprob[None][index][:, : call.vocab_size]
        lanes = z.new_zeros(len(z), GRADIENT_LANES)
        for part in direct.split(GRADIENT_LANES, 1):
            lanes[:, : part.shape[1]] += part
        return direct, tree_sum(lanes)[:, None]

    shape = (len(call.state), targets_per_row(call))
    targets = call.targets.view(shape)[rows].long()
    grads = torch.where(targets != call.ignore_index, call.grad_logprob.view(shape)[rows], 0.0)
    for k in range(shape[1]):
        column, grad = targets[:, k, None].clamp(0, call.vocab_size - 1), grads[:, k, None]
        in_shard = column == targets[:, k, None]  # else another shard holds the target
        direct.scatter_(1, column, direct.gather(1, column) + torch.where(in_shard, grad, 0.0))
        total += grad
    return direct, total


def _coefficients(call: ScoreGrad, rows: slice, direct_sum: Tensor) -> tuple[Tensor, ...]:
    """The gradient is `direct + p * (constant + log2_p_coeff * log2(p) + p_coeff * p)`."""
    inverse_temperature, entropy, sum_p_squared = call.state[rows, 2:, None].unbind(1)
    grad_entropy, grad_logsumexp, grad_squared = (
        torch.zeros_like(direct_sum) if grad is None else grad.view(-1, 1)[rows]
        for grad in (call.grad_entropy, call.grad_logsumexp, call.grad_sum_p_squared)
    )
    p_coeff = grad_squared * 2.0
    constant = grad_logsumexp - direct_sum - grad_entropy * entropy - p_coeff * sum_p_squared
    coefficients = (constant, grad_entropy * -f32(LN2), p_coeff)
    return tuple(each * inverse_temperature for each in coefficients)
