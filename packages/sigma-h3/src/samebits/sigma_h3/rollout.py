"""Takes a rollout's steps, and writes them into its trajectory. It knows no framework."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import FLOATS, check_choice, check_integer, check_tensor
from samebits.sigma_h3 import checks
from samebits.sigma_h3.contract import KINDS, MAX_POINTS
from samebits.sigma_h3.trajectory import Action, Path, Sde, Trajectory


class Rollout:
    """For each step, call `check`, then `sample` if it is stochastic or else `record`."""

    def __init__(
        self,
        generators: Sequence[torch.Generator] | torch.Generator,
        kind: str,
        noise_level: float,
        window: Iterable[int] | None,
    ) -> None:
        check_choice("kind", kind, KINDS)
        self._generators = _checked_generators(generators)
        self._window = None if window is None else _checked_window(window)
        if self._window != frozenset():
            noise_level = checks.checked_noise_level(noise_level, kind)
        self._options = kind, noise_level
        self.trajectory = Trajectory()

    @property
    def has_begun(self) -> bool:
        return self.trajectory.num_samples > 0

    def begin(self, sigmas: Tensor, timesteps: Tensor, velocity_toward: str, first: int) -> None:
        """Reads the schedule, which waits for a GPU once. `first` is the first step's index."""
        numbers = tuple(sigmas.tolist()), tuple(timesteps.tolist())
        sde = Sde(*numbers, *self._options, velocity_toward)
        window, taken = self._window, range(first, len(sde.timesteps))
        if window is None:  # CPS scales its noise by the next sigma
            window = frozenset(at for at in taken if sde.kind != "cps" or sde.sigmas[at + 1] > 0)
        elif missed := sorted(at for at in window if at not in taken):
            raise ValueError(
                f"window has step {missed[0]}, but this run takes steps {first} to {taken[-1]}"
            )
        if window:
            checks.check_steps_have_logprobs(sde.sigmas, sorted(window), *self._options)
        self._sde, self._timesteps, self.stochastic_steps = sde, timesteps, window

    def check(self, timesteps: Tensor, index: int, latents: Tensor, velocity: Tensor) -> None:
        check_tensor("sample", latents, FLOATS)
        check_tensor("model_output", velocity, FLOATS, latents.device)
        if latents.shape[:1] != (len(self._generators),):
            raise ValueError(
                f"generators must have one for each sample: got {len(self._generators)}, for "
                f"latents of shape {list(latents.shape)}"
            )
        if not self.has_begun:
            return
        earlier = self.trajectory._paths[0].latents
        if timesteps is not self._timesteps or index in earlier:
            raise RuntimeError(
                "the schedule was set again during this rollout: run the pipeline once in each "
                "`rollout`, and join their trajectories with `Trajectory.cat`"
            )
        if latents.shape[1:] != (shape := earlier[max(earlier)].shape):
            raise ValueError(
                f"each latent must keep the shape {list(shape)} that it had earlier in this "
                f"rollout, got {list(latents.shape[1:])}"
            )

    def sample(self, index: int, latents: Tensor, velocity: Tensor, dtype: torch.dtype) -> Tensor:
        """The next latents, in `dtype`. The log-prob is that of exactly those values."""
        latents, velocity = latents.detach(), velocity.detach()
        noise = [
            torch.randn(latents.shape[1:], generator=x, dtype=torch.float32, device=x.device)
            for x in self._generators
        ]
        on_device = torch.stack([x.to(latents.device) for x in noise])
        result = self._sde.step(index, latents, velocity, noise=on_device)
        if dtype != latents.dtype:
            rounded = result.next_sample.to(dtype)
            result = self._sde.step(index, latents, velocity, next_sample=rounded)
        self.record(index, latents)
        rows = zip(*map(_copied_rows, (velocity, result.next_sample, result.logprob)), strict=True)
        for path, row in zip(self.trajectory._paths, rows, strict=True):
            path.actions[index] = Action(*row)
        return result.next_sample

    def record(self, index: int, latents: Tensor) -> None:
        trajectory = self.trajectory
        if not self.has_begun:
            trajectory._sde, trajectory._paths = self._sde, [Path({}, {}) for _ in self._generators]
        for path, latent in zip(trajectory._paths, _copied_rows(latents), strict=True):
            path.latents[index] = latent


def _copied_rows(x: Tensor) -> list[Tensor]:
    """Pipelines write latents in place. And a view of one copy would pickle the whole batch."""
    return [row.clone() for row in x.detach()]


def _checked_generators(generators: Any) -> list[torch.Generator]:
    listed = list(generators) if isinstance(generators, Iterable) else [generators]
    if not listed or not all(isinstance(x, torch.Generator) for x in listed):
        raise TypeError(f"generators must be one torch.Generator a sample, got {generators!r}")
    if len(set(map(id, listed))) < len(listed):
        raise ValueError(
            "generators holds one generator twice, so a sample's noise would depend on its batch"
        )
    return listed


def _checked_window(window: Any) -> frozenset[int]:
    steps = window.tolist() if hasattr(window, "tolist") else window
    if not isinstance(steps, Iterable):
        raise TypeError(f"window must hold step indices, as range(2, 6) does; got {window!r}")
    if isinstance(steps, tuple) and len(steps) == 2:
        raise TypeError(
            f"window {steps} could be two steps or a range: give {list(steps)} or range{steps}"
        )
    return frozenset(check_integer("a step of window", at, 0, MAX_POINTS) for at in steps)
