"""diffusers' `MiniMaxH3Scheduler` on samebits' kernels, with the same config, attributes and bits.

What has no kernel is left to diffusers' own code: explicit sigmas, float64, tensors that broadcast,
and a blend at a timestep that isn't the schedule's.
"""

from typing import Any

import torch
from diffusers import MiniMaxH3Scheduler as Upstream
from diffusers.schedulers.scheduling_minimax_h3 import MiniMaxH3SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from samebits import sigma_h3
from samebits.core.arguments import FLOATS
from samebits.core.patching import Patch, Site, install, known_digest

__all__ = ["MiniMaxH3Scheduler", "patch"]

_DIGESTS = {"set_timesteps": "304b6417d763", "step": "652323ffad5c", "scale_noise": "4e236a138394"}


class MiniMaxH3Scheduler(Upstream):  # type: ignore[misc]
    """Takes the place of diffusers' class of this name."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Not in `__init__`, whose signature diffusers reads as the config's keys.
        for method, digest in _DIGESTS.items():
            known_digest(method, Upstream, method, [digest])
        return super().__new__(cls)

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        sigmas: list[float] | Tensor | None = None,
    ) -> None:
        if sigmas is not None or num_inference_steps is None:
            Upstream.set_timesteps(self, num_inference_steps, device, sigmas)
            return
        schedule = sigma_h3.sigma_schedule(int(num_inference_steps), self.shift, device=device)
        self.sigmas, self.timesteps, self.num_inference_steps = schedule
        self._step_index: int | None = None
        self._begin_index: int | None = None

    def step(
        self,
        model_output: Tensor,
        timestep: float | Tensor,
        sample: Tensor,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> Any:
        form = "stochastic" if self.config.stochastic_sampling else self.config.euler_update_form
        index = _index(self, timestep, form) if _have_a_kernel(sample, model_output) else None
        if index is None:
            return Upstream.step(self, model_output, timestep, sample, generator, return_dict)
        noise = None
        if form == "stochastic":
            noise = randn_tensor(sample.shape, generator, sample.device, torch.float32)
        sigmas = self.sigmas.to(sample.device)
        schedule = sigma_h3.SigmaSchedule(sigmas, self.timesteps, len(self.timesteps))
        result = sigma_h3.step(schedule, index, sample, model_output, form=form, noise=noise)
        self._step_index = index + 1
        return MiniMaxH3SchedulerOutput(prev_sample=result) if return_dict else (result,)

    def scale_noise(self, sample: Tensor, timestep: float | Tensor, noise: Tensor) -> Tensor:
        # diffusers takes any tensor at face value, and checking one would wait for the GPU.
        if isinstance(timestep, float) and 0 <= timestep <= 1 and _have_a_kernel(sample, noise):
            return sigma_h3.scale_noise(sample, timestep, noise)
        return Upstream.scale_noise(self, sample, timestep, noise)


def patch(target: Any) -> Patch:
    """Gives a `MiniMaxH3Scheduler`, or each one in a pipeline, the methods of the class above."""
    parts = {f"{name}.": part for name, part in getattr(target, "components", {}).items()}
    sites = []
    for prefix, part in (parts or {"": target}).items():
        if not isinstance(part, Upstream):
            continue
        for method, digest in _DIGESTS.items():
            ours = getattr(MiniMaxH3Scheduler, method)
            if getattr(type(part), method) is not ours:
                known_digest(prefix + method, type(part), method, [digest])
            sites.append(Site(prefix + method, part, method, ours, {}))
    return install(sites, wanted=f"MiniMaxH3Scheduler in {type(target).__name__}")


def _have_a_kernel(sample: Tensor, other: Tensor) -> bool:
    return sample.dtype in FLOATS and other.dtype in FLOATS and sample.shape == other.shape


def _index(scheduler: Any, timestep: float | Tensor, form: str) -> int | None:
    """The index of this step, if the kernel can take it from the schedule alone."""
    is_float_tensor = isinstance(timestep, Tensor) and timestep.is_floating_point()
    if not (is_float_tensor or isinstance(timestep, float)) or scheduler.sigmas is None:
        return None  # for diffusers' own error
    index = scheduler.begin_index if scheduler.step_index is None else scheduler.step_index
    if index is None:
        index = scheduler.index_for_timestep(timestep)
    # Only the blend reads the timestep.
    return index if form != "blend" or _equals(timestep, scheduler.timesteps[index]) else None


def _equals(timestep: float | Tensor, expected: Tensor) -> bool:
    if not isinstance(timestep, Tensor):
        return timestep == expected.item()
    # A pipeline passes elements of `timesteps`, which are recognised without waiting for the GPU.
    return timestep.ndim == 0 and (
        timestep.data_ptr() == expected.data_ptr() or timestep.item() == expected.item()
    )
