"""A sample's scalar coefficients for one step, as in reference/coefficients.py.

An invalid step index or timestep makes them NaN.
"""

from typing import Any

import triton
import triton.language as tl

from samebits.core.numerics.triton import INF, divide, nan, rounded, sqrt
from samebits.sigma_h3 import contract
from samebits.sigma_h3.batch import is_per_sample
from samebits.sigma_h3.calls import Transition, TransitionGrad, Update, UpdateGrad

_NEARLY_ONE, _MIN_TIMESTEP = tl.constexpr(contract.NEARLY_ONE), tl.constexpr(contract.MIN_TIMESTEP)


def interval_arguments(call: Update | UpdateGrad | Transition | TransitionGrad) -> dict[str, Any]:
    return {
        "sigmas": call.sigmas,
        "steps": 0 if call.sigmas is None else call.sigmas.numel() - 1,
        "indices": call.indices,
        "index": call.step_index,
        "stride": int(is_per_sample(call.indices)),
    }


@triton.jit
def load_interval(
    sigmas: tl.tensor, steps: tl.tensor, indices: tl.tensor, index: tl.tensor, at: tl.tensor
) -> tl.tuple:
    """(whether the step is the first, its sigma, the next sigma)."""
    if indices is not None:
        index = tl.load(indices + at).to(tl.int64)
    valid = (index >= 0) & (index < steps)
    sigma = tl.load(sigmas + index, mask=valid, other=nan())
    return index == 0, sigma, tl.load(sigmas + index + 1, mask=valid, other=nan())


@triton.jit
def step_weights(interval: tl.tuple, FORM: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """(dt, a, b): a step moves by `dt * velocity`, and mixes two terms with weights a and b."""
    _, sigma, next_sigma = interval
    if FORM == "velocity":
        dt, a, b = sigma - next_sigma, sigma * 0.0 + 1.0, tl.zeros_like(sigma)
    elif FORM == "stochastic":
        dt, a, b = sigma, 1.0 - next_sigma, next_sigma
    else:
        dt, a = rounded(1.0 - rounded(1.0 - sigma, DTYPE), DTYPE), divide(next_sigma, sigma)
        b = 1.0 - a
    return dt, a, b


@triton.jit
def noising_weights(
    timesteps: tl.tensor, a: tl.tensor, b: tl.tensor, at: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    if timesteps is not None:
        t = tl.load(timesteps + at)
        a = rounded(tl.where((t >= _MIN_TIMESTEP) & (t <= 1), t, nan()), DTYPE)
        b = rounded(1.0 - a, DTYPE)
    return tl.zeros_like(a), a, b


@triton.jit
def gaussian(
    interval: tl.tuple, level: tl.tensor, is_flow: tl.tensor, IS_CPS: tl.constexpr
) -> tl.tuple:
    """(A, B, std): the next sample is normal, with mean `A * sample + B * velocity`.

    `level` is the contract's `noise_parameter`.
    """
    is_first, sigma, next_sigma = interval
    h, one_minus_sigma = sigma - next_sigma, 1.0 - sigma
    if IS_CPS:
        removed = next_sigma * level
        variance = next_sigma * removed * (2.0 - level)
        sample_coeff, velocity_coeff = 1.0 - removed, h + removed * one_minus_sigma
    else:
        flow_denominator = tl.where(
            is_first & (sigma >= _NEARLY_ONE), 1.0 - next_sigma, one_minus_sigma
        )
        k = divide(level * level, tl.where(is_flow != 0, flow_denominator, sigma))
        variance = k * sigma * h
        sample_coeff, velocity_coeff = 1.0 - 0.5 * k * h, h * (1.0 + 0.5 * k * one_minus_sigma)
    finite = tl.abs(sample_coeff) + tl.abs(velocity_coeff) + variance < INF
    valid = (h > 0) & (next_sigma >= 0) & (variance > 0) & finite
    std = tl.where(valid, sqrt(variance), nan())
    return tl.where(valid, sample_coeff, nan()), tl.where(valid, velocity_coeff, nan()), std
