"""The few float32 numbers that a sample's step needs. All are NaN if it has no such step."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.numerics import f32
from samebits.core.numerics.reference import divide, sqrt
from samebits.sigma_h3.calls import Transition, TransitionGrad, Update, UpdateGrad
from samebits.sigma_h3.contract import MIN_TIMESTEP, NEARLY_ONE, noise_parameter


class Interval(NamedTuple):
    at: Tensor
    sigma: Tensor
    next_sigma: Tensor


class Weights(NamedTuple):
    """An update moves the sample by `reach * velocity`, and mixes two terms by `a` and `b`."""

    reach: Tensor
    a: Tensor
    b: Tensor


class Gaussian(NamedTuple):
    """The next sample is normal. Its mean is the weighted sum of the sample and the velocity."""

    sample_weight: Tensor
    velocity_weight: Tensor
    std: Tensor


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).float()


def interval_of(call: Update | UpdateGrad | Transition | TransitionGrad) -> Interval:
    sigmas = call.sigmas
    assert sigmas is not None
    if call.indices is None:
        index = sigmas.new_full((), call.step_index, dtype=torch.int64)
        return Interval(index, sigmas[call.step_index], sigmas[call.step_index + 1])
    index = call.indices.long()
    safe = index.clamp(0, len(sigmas) - 2)
    return Interval(index, *(sigmas.take(safe + n).where(safe == index, math.nan) for n in (0, 1)))


def weights_of(call: Update | UpdateGrad) -> Weights:
    dtype = call.sample_dtype
    if call.form == "scale_noise":
        if (t := call.timesteps) is None:
            numbers = (0.0, call.timestep, 1 - call.timestep)
            return Weights(*(call[0].new_full((), f32(x), dtype=torch.float32) for x in numbers))
        t = rounded(t.where((t >= MIN_TIMESTEP) & (t <= 1), math.nan), dtype)
        return Weights(torch.zeros_like(t), t, rounded(1 - t, dtype))
    _, sigma, next_sigma = interval_of(call)
    if call.form == "velocity":
        return Weights(sigma - next_sigma, sigma * 0 + 1, torch.zeros_like(sigma))
    if call.form == "stochastic":
        return Weights(sigma, 1 - next_sigma, next_sigma)
    # diffusers recovers this sigma from the timestep, in the sample's dtype.
    ratio = next_sigma / sigma
    return Weights(rounded(1 - rounded(1 - sigma, dtype), dtype), ratio, 1 - ratio)


def gaussian_of(call: Transition | TransitionGrad) -> Gaussian:
    index, sigma, next_sigma = interval_of(call)
    h, clean = sigma - next_sigma, 1 - sigma
    level = f32(noise_parameter(call.kind, call.noise_level))
    if call.kind == "cps":
        removed = next_sigma * level  # how much of the predicted noise gives way to fresh noise
        variance = next_sigma * removed * f32(2 - level)
        sample_weight, velocity_weight = 1 - removed, h + removed * clean
    else:  # expanded, the other two differ only in the denominator of k
        denominator = sigma
        if call.kind == "flow_grpo":
            denominator = torch.where((index == 0) & (sigma >= NEARLY_ONE), 1 - next_sigma, clean)
        k = divide(f32(level * level), denominator)
        variance = k * sigma * h
        sample_weight, velocity_weight = 1 - 0.5 * k * h, h * (1 + 0.5 * k * clean)
    finite = sample_weight.abs() + velocity_weight.abs() + variance < math.inf
    valid = (h > 0) & (next_sigma >= 0) & (variance > 0) & finite
    return Gaussian(
        *(x.where(valid, math.nan) for x in (sample_weight, velocity_weight, sqrt(variance)))
    )
