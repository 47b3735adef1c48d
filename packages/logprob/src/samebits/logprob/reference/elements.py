"""The arithmetic on single logits that forward and backward share."""

import math

import torch
from torch import Tensor

from samebits.core.numerics import LOG2E, f32
from samebits.core.numerics.reference import divide, exp2_bounded, fma
from samebits.logprob.contract import TANH_COEFFICIENTS


def capped(x: Tensor, cap: float | None) -> Tensor:
    """`cap * tanh(x / cap)` in float32. A `-inf` mask stays a mask."""
    x = x.float()
    if cap is None:
        return x
    cap = f32(cap)
    a = x * inverse(cap)
    square = a * a
    series = torch.full_like(x, TANH_COEFFICIENTS[-1])
    for coefficient in reversed(TANH_COEFFICIENTS[:-1]):
        series = fma(series, square, coefficient)
    growth = exp2_bounded((a.abs() * f32(2 * LOG2E)).clamp(max=64.0))
    saturating = (cap - divide(2 * cap, growth + 1.0)).copysign(x)
    result = torch.where(a.abs() < 1.0, fma(x * square, series, x), saturating)
    return torch.where(x > -math.inf, result, x)


def inverse(cap: float) -> float:
    return f32(1 / f32(cap))


def log_probability(z: Tensor, state: Tensor) -> Tensor:
    """For capped logits `[rows, n]`. Halving z and the maximum first avoids an overflow."""
    max_logit, log_sum, inverse_temperature = state[:, :3, None].unbind(1)
    return fma(fma(z, 0.5, max_logit * -0.5), inverse_temperature * 2.0, 0.0 - log_sum)
