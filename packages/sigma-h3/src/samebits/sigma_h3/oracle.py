"""The same functions as their papers write them, independent of the contract. Give them float64."""

import math

import torch
from torch import Tensor

from samebits.sigma_h3 import SdeStep, SigmaSchedule


def sigma_schedule(num_points: int, shift: float, device: torch.device) -> SigmaSchedule:
    """Keeps every point."""
    base = torch.linspace(1, 0, num_points, dtype=torch.float64, device=device)
    sigmas = shift * base / (1 + (shift - 1) * base)
    return SigmaSchedule(sigmas, 1 - sigmas[:-1], num_points - 1)


def step(
    schedule: SigmaSchedule,
    index: int | Tensor,
    sample: Tensor,
    velocity: Tensor,
    *,
    form: str = "blend",
    noise: Tensor | None = None,
    velocity_toward: str = "data",
) -> Tensor:
    sigma, next_sigma = _interval(schedule, index, sample)
    velocity = velocity if velocity_toward == "data" else -velocity
    if form == "stochastic" and noise is not None:
        return (1 - next_sigma) * (sample + sigma * velocity) + next_sigma * noise
    return sample + (sigma - next_sigma) * velocity


def scale_noise(sample: Tensor, timestep: float | Tensor, noise: Tensor) -> Tensor:
    t = _lined_up(timestep, sample) if isinstance(timestep, Tensor) else timestep
    return t * sample + (1 - t) * noise


def sde_step(
    schedule: SigmaSchedule,
    index: int | Tensor,
    sample: Tensor,
    velocity: Tensor,
    *,
    kind: str,
    noise_level: float,
    noise: Tensor | None = None,
    next_sample: Tensor | None = None,
    velocity_toward: str = "data",
) -> SdeStep:
    sigma, next_sigma = _interval(schedule, index, sample)
    x, u, d = sample, velocity if velocity_toward == "noise" else -velocity, next_sigma - sigma
    if kind == "flow_grpo":
        starts_at_one = (sigma == schedule.sigmas[0]) & (sigma >= 1 - 2**-16)
        g = noise_level * (sigma / (1 - torch.where(starts_at_one, next_sigma, sigma))).sqrt()
        mean = x * (1 + g**2 * d / (2 * sigma)) + u * d * (1 + g**2 * (1 - sigma) / (2 * sigma))
        std = g * (-d).sqrt()
    elif kind == "cps":
        x0, x1, angle = x - sigma * u, x + (1 - sigma) * u, noise_level * math.pi / 2
        mean = (1 - next_sigma) * x0 + next_sigma * math.cos(angle) * x1
        std = next_sigma * math.sin(angle)
    else:
        x0 = x - sigma * u
        mean = x + d * u + noise_level**2 / 2 * d * (x - (1 - sigma) * x0) / sigma**2
        std = noise_level * (-d).sqrt()
    if noise is not None:
        next_sample = (mean + std * noise).detach()
    assert next_sample is not None
    density = -((next_sample - mean) ** 2) / (2 * std**2) - std.log() - math.log(2 * math.pi) / 2
    logprob = density.reshape(len(x), -1).mean(1)
    return SdeStep(next_sample, logprob, mean, std.flatten().expand(len(x)))


def _interval(schedule: SigmaSchedule, index: int | Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    return _lined_up(schedule.sigmas[index], like), _lined_up(schedule.sigmas[index + 1], like)


def _lined_up(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))
