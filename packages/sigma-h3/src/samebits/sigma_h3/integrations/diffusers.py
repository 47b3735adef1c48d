"""Drop-ins for diffusers' flow-matching schedulers, with their configs, attributes and bits."""

import math
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers import MiniMaxH3Scheduler as Upstream
from diffusers import (
    SchedulerMixin as SchedulerMixin,
)  # a saved pipeline's loader looks for it here
from diffusers.schedulers.scheduling_flow_match_euler_discrete import (
    FlowMatchEulerDiscreteSchedulerOutput,
)
from diffusers.schedulers.scheduling_minimax_h3 import MiniMaxH3SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from samebits import sigma_h3
from samebits.core.arguments import FLOATS
from samebits.core.patching import Patch, Site, install, known_digest
from samebits.sigma_h3.integrations._rl_scheduler import RLScheduler, is_view_of

__all__ = [
    "FlowMatchRLScheduler",
    "MiniMaxH3RLScheduler",
    "MiniMaxH3Scheduler",
    "RLScheduler",
    "patch",
]

_DIGESTS = {"set_timesteps": "304b6417d763", "step": "652323ffad5c", "scale_noise": "4e236a138394"}


class MiniMaxH3Scheduler(Upstream):  # type: ignore[misc]
    """A subclass of diffusers' `MiniMaxH3Scheduler` that runs on samebits' kernels.

    Make one with `MiniMaxH3Scheduler.from_config(pipeline.scheduler.config)`. Its config, methods
    and results are the original's, bit for bit. What has no kernel is left to diffusers' own code:
    explicit sigmas, float64, tensors that broadcast, and a blend at a timestep that isn't the
    schedule's.
    """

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


class MiniMaxH3RLScheduler(RLScheduler, MiniMaxH3Scheduler):
    """A scheduler for RL on MiniMax-H3, to put in the place of a pipeline's `MiniMaxH3Scheduler`.

    Make one with `MiniMaxH3RLScheduler.from_config(pipeline.scheduler.config)`. Inside `rollout` it
    adds noise to the steps and records them for training. Outside, it steps as the original does.
    """

    @property
    def velocity_toward(self) -> str:
        """Where the model's output points. In MiniMax-H3 that is always `"data"`."""
        return "data"

    @classmethod
    def extract_init_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if "num_train_timesteps" in config_dict:
            raise ValueError(
                "config isn't MiniMax-H3's, and other models' velocities point toward the noise: "
                "use FlowMatchRLScheduler"
            )
        return super().extract_init_dict(config_dict, **kwargs)

    def step(
        self,
        model_output: Tensor,
        timestep: float | Tensor,
        sample: Tensor,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> Any:
        def original() -> Any:
            return MiniMaxH3Scheduler.step(self, model_output, timestep, sample, generator)[0]

        # H3's pipelines make one sample, and step its `[rows, channels]`.
        result = self._take_step(
            model_output, timestep, sample, original, dtype=sample.dtype, has_batch=sample.ndim > 2
        )
        return MiniMaxH3SchedulerOutput(prev_sample=result) if return_dict else (result,)


class FlowMatchRLScheduler(RLScheduler, FlowMatchEulerDiscreteScheduler):  # type: ignore[misc]
    """A scheduler for RL, to put in the place of a pipeline's `FlowMatchEulerDiscreteScheduler`.

    It suits Flux, SD3, Qwen-Image and Wan. Make one with
    `FlowMatchRLScheduler.from_config(pipeline.scheduler.config)`. Inside `rollout` it adds noise to
    the steps and records them for training. Outside, it steps as the original does.
    """

    @property
    def velocity_toward(self) -> str:
        """Where the model's output points: `"noise"`, or `"data"` under `invert_sigmas`."""
        return "data" if self.config.invert_sigmas else "noise"

    @classmethod
    def extract_init_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if "euler_update_form" in config_dict or "MiniMaxH3" in config_dict.get("_class_name", ""):
            raise ValueError(
                "config is MiniMax-H3's, whose velocity points toward the data: use "
                "MiniMaxH3RLScheduler"
            )
        # Wan's checkpoints come with UniPC. diffusers would drop its shift, and sample with 1.
        for source in (kwargs, config_dict):
            if "shift" not in {**source, **kwargs} and "flow_shift" in source:
                kwargs["shift"] = source["flow_shift"]
        return super().extract_init_dict(config_dict, **kwargs)

    def step(
        self,
        model_output: Tensor,
        timestep: float | Tensor,
        sample: Tensor,
        s_churn: float = 0.0,
        s_tmin: float = 0.0,
        s_tmax: float = math.inf,
        s_noise: float = 1.0,
        generator: torch.Generator | None = None,
        per_token_timesteps: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        def original() -> Any:
            options = s_churn, s_tmin, s_tmax, s_noise, generator, per_token_timesteps
            step = FlowMatchEulerDiscreteScheduler.step
            return step(self, model_output, timestep, sample, *options)[0]

        if per_token_timesteps is None:
            result = self._take_step(
                model_output, timestep, sample, original, dtype=model_output.dtype
            )
        elif self._rollout is None:
            result = original()
        else:
            raise ValueError(
                "per_token_timesteps must be None in a rollout: a sample has one sigma"
            )
        return FlowMatchEulerDiscreteSchedulerOutput(result) if return_dict else (result,)

    def _noise_sigmas(self) -> Tensor:
        sigmas: Tensor = self.sigmas
        return 1 - sigmas if self.config.invert_sigmas else sigmas


def patch(target: Any) -> Patch:
    """Makes diffusers' `MiniMaxH3Scheduler` objects run on samebits' kernels, with the same bits.

    Args:
        target: one scheduler, or a pipeline, all of whose MiniMax-H3 schedulers are patched.

    Returns:
        A handle, whose `undo()` brings diffusers' own code back.

    Raises:
        PatchError: if there is no such scheduler, or its code isn't what the patch knows.
    """
    parts = {f"{name}.": part for name, part in getattr(target, "components", {}).items()}
    sites = []
    for prefix, part in (parts or {"": target}).items():
        if not isinstance(part, Upstream):
            continue
        owner = MiniMaxH3RLScheduler if isinstance(part, RLScheduler) else MiniMaxH3Scheduler
        for method, digest in _DIGESTS.items():
            ours = getattr(owner, method)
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
    return is_view_of(timestep, expected) or (
        timestep.ndim == 0 and timestep.item() == expected.item()
    )
