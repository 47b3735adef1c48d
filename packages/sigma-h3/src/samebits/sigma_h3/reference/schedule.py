"""The shifted grid. It avoids `torch.linspace`, whose bits depend on whether the CPU has FMA."""

import torch
from torch import Tensor

from samebits.core.numerics import f32
from samebits.sigma_h3.calls import Points, Table


def build_schedule(call: Points, out: Table) -> None:
    sigmas = _shifted_grid(call.num_points, call.shift, out.sigmas.device)
    if out.length is None:
        out.sigmas.copy_(sigmas)
        out.timesteps.copy_(1 - sigmas[:-1])
        return
    # A duplicate lands on its twin, so the order of the writes doesn't matter.
    slots = (sigmas.diff(prepend=sigmas[:1]) != 0).cumsum(0)
    out.sigmas.scatter_(0, slots, sigmas)
    out.timesteps.scatter_(0, slots[:-1], 1 - sigmas[:-1])
    out.length.copy_(slots[-1] + 1)


def count_on_host(num_points: int, shift: float) -> int:
    """How many sigmas stay."""
    return 1 + int(_shifted_grid(num_points, shift, torch.device("cpu")).diff().count_nonzero())


def _shifted_grid(num_points: int, shift: float, device: torch.device) -> Tensor:
    step, half = f32(-1 / (num_points - 1)), num_points // 2
    # Exact in float64, where every term is a multiple of 2^-47, so rounding it is an FMA.
    base = torch.arange(num_points, dtype=torch.float64, device=device).mul_(step)
    base[:half].add_(1)
    base[half:].sub_(step * (num_points - 1))
    base = base.float()
    return (base * f32(shift)).div_((base * f32(shift - 1)).add_(1))
