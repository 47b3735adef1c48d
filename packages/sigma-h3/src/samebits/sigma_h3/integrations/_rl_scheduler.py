"""What the RL schedulers add to a diffusers scheduler."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from samebits.sigma_h3.rollout import Rollout
from samebits.sigma_h3.trajectory import Trajectory


class RLScheduler:
    """The base class that gives `FlowMatchRLScheduler` and `MiniMaxH3RLScheduler` their `rollout`.

    Use one of those two. In a subclass of your own, it must come before diffusers' class.
    """

    config: Any
    sigmas: Any
    timesteps: Any
    begin_index: Any
    index_for_timestep: Any
    _step_index: int | None
    _rollout: Rollout | None = None

    @property
    def velocity_toward(self) -> str:
        """Where the model's output points: `"data"` or `"noise"`."""
        raise NotImplementedError

    @contextmanager
    def rollout(
        self,
        generators: Sequence[torch.Generator] | torch.Generator,
        *,
        kind: str = "flow_grpo",
        noise_level: float = 0.7,
        window: Iterable[int] | None = None,
    ) -> Iterator[Trajectory]:
        """A `with` block in which one run of the pipeline takes noisy steps, and is recorded.

        Args:
            generators: a `torch.Generator` for each sample, from which its noise is drawn. Give the
                pipeline the same objects, for its first latents.
            kind: the formula of a noisy step: `"flow_grpo"`, `"dance_grpo"` or `"cps"`.
            noise_level: how much noise a step adds. Above 0, and at most 1 for `"cps"`.
            window: the indices of the stochastic steps, such as `range(2, 6)`. The others are the
                original scheduler's. None takes every step that can have noise.

        Yields:
            The trajectory, which holds each step's latents and log-prob once the pipeline has run.
        """
        if self._rollout is not None:
            raise RuntimeError("this scheduler is already in a rollout")
        if self.config.stochastic_sampling:
            raise ValueError(
                "a rollout needs stochastic_sampling=False in the config, since that noise has no "
                "log-prob; kind='cps' with noise_level=1 takes the same step and has one"
            )
        self._rollout = Rollout(generators, kind, noise_level, window)
        try:
            yield self._rollout.trajectory
        finally:
            self._rollout = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy is outside the rollout, or it would add noise that the trajectory never sees."""
        return vars(self) | {"_rollout": None}

    def _noise_sigmas(self) -> Tensor:
        sigmas: Tensor = self.sigmas
        return sigmas

    def _take_step(
        self,
        velocity: Tensor,
        timestep: float | Tensor,
        sample: Tensor,
        original_step: Callable[[], Tensor],
        *,
        dtype: torch.dtype,
        has_batch: bool = True,
    ) -> Tensor:
        """`dtype` is that of the original step's result."""
        if velocity.shape != sample.shape:
            raise ValueError(
                f"sample and model_output must have one shape, got {list(sample.shape)} and "
                f"{list(velocity.shape)}"
            )
        index, rollout = self._checked_index(timestep), self._rollout
        if rollout is None:
            return original_step()
        latents, velocity = (sample, velocity) if has_batch else (sample[None], velocity[None])
        rollout.check(self.timesteps, index, latents, velocity)
        if not rollout.has_begun:
            rollout.begin(self._noise_sigmas(), self.timesteps, self.velocity_toward, index)
        if index not in rollout.stochastic_steps:
            result = original_step()
            rollout.record(index, latents)
            return result
        result = rollout.sample(index, latents, velocity, dtype)
        self._step_index = index + 1
        return result if has_batch else result[0]

    def _checked_index(self, timestep: float | Tensor) -> int:
        """diffusers counts steps, and would take the next one whatever timestep the model saw."""
        if self.timesteps is None:
            raise RuntimeError("there is no schedule yet: call set_timesteps before step")
        index: int | None = self.begin_index if self._step_index is None else self._step_index
        if index is not None and index >= len(self.timesteps):
            raise RuntimeError(
                f"all {len(self.timesteps)} steps are taken: call set_timesteps to start again"
            )
        if index is not None and is_view_of(timestep, self.timesteps[index]):
            return index
        value, schedule = _number(timestep), self.timesteps.tolist()
        if value not in schedule:
            nearest = min(schedule, key=lambda each: abs(each - value))
            raise ValueError(
                f"timestep {value} isn't in the schedule, whose nearest is {nearest}: pass an "
                "element of `scheduler.timesteps`, neither scaled nor rounded"
            )
        if index is None:
            return int(self.index_for_timestep(value))
        if schedule[index] != value:
            raise ValueError(
                f"timestep {value} is step {schedule.index(value)} of the schedule, but the next "
                f"step is {index}, at timestep {schedule[index]}"
            )
        return index


def is_view_of(timestep: float | Tensor, element: Tensor) -> bool:
    """A pipeline passes elements of `timesteps`, which this knows without waiting for the GPU."""
    return (
        isinstance(timestep, Tensor)
        and (timestep.shape, timestep.dtype) == (element.shape, element.dtype)
        and timestep.data_ptr() == element.data_ptr()
    )


def _number(timestep: float | Tensor) -> float:
    values = torch.as_tensor(timestep, device="cpu")
    if not values.is_floating_point():
        raise ValueError(
            f"timestep must be an element of `scheduler.timesteps`, not an index; got {timestep}"
        )
    distinct = torch.as_tensor(timestep, dtype=torch.float32, device="cpu").unique().tolist()
    if len(distinct) != 1:
        raise ValueError(f"timestep must be one value for the whole batch, got {distinct}")
    return float(distinct[0])
