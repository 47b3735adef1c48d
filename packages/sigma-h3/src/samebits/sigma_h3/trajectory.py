"""What a rollout records, and how training replays it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from samebits.core.arguments import FLOATS, check_integer, check_tensor
from samebits.sigma_h3.ops import SdeStep, sde_step
from samebits.sigma_h3.schedules import SigmaSchedule

Indices = int | Sequence[int] | Tensor


class Sde(NamedTuple):
    """What a step's density depends on, besides its tensors.

    It holds plain numbers, so it outlives the scheduler's next schedule and goes with any device.
    """

    sigmas: tuple[float, ...]  # the share of noise, which falls
    timesteps: tuple[float, ...]  # as the scheduler gives them to the model
    kind: str
    noise_level: float
    velocity_toward: str

    def step(self, index: int | Tensor, sample: Tensor, velocity: Tensor, **given: Any) -> SdeStep:
        sigmas = _sent(self.sigmas, torch.float32, sample.device)
        return sde_step(
            SigmaSchedule(sigmas, 1 - sigmas[:-1], len(self.timesteps)),
            index,
            sample,
            velocity,
            kind=self.kind,
            noise_level=self.noise_level,
            velocity_toward=self.velocity_toward,
            **given,
        )


class Action(NamedTuple):
    """One sample's stochastic step."""

    velocity: Tensor
    next_latent: Tensor
    logprob: Tensor


class Path(NamedTuple):
    """One sample's record, by step."""

    latents: dict[int, Tensor]
    actions: dict[int, Action]


@dataclass(frozen=True, eq=False)
class Transitions:
    """A training batch of recorded steps, from `Trajectory.select` or `Trajectory.batches`.

    Row `i` is step `steps[i]` of sample `samples[i]`. Run the model on `latents` at `timesteps`,
    and pass its velocity to `replay`.

    Attributes:
        samples: `[N]` in int64.
        steps: `[N]` in int64.
        timesteps: `[N]` in float32, as the scheduler gave them to the model.
        latents: `[N, ...]`, before the step.
        velocity: the model's output in the rollout.
        next_latents: after the step.
        logprob: `[N]` in float32, the rollout's.
    """

    samples: Tensor
    steps: Tensor
    timesteps: Tensor
    latents: Tensor
    velocity: Tensor
    next_latents: Tensor
    logprob: Tensor
    _sde: Sde = field(repr=False)

    def __len__(self) -> int:
        return len(self.steps)

    def replay(self, velocity: Tensor, *, backend: str | None = None) -> SdeStep:
        """Scores the recorded steps under `velocity`. The result is differentiable in it.

        Args:
            velocity: for `latents` at `timesteps`, as the pipeline would give it to the scheduler:
                after guidance, and with the model's own sign.
        """
        check_tensor("velocity", velocity, FLOATS, self.latents.device)
        if velocity.shape != self.latents.shape:
            raise ValueError(
                f"velocity must have the recorded latents' shape {list(self.latents.shape)}, "
                f"got {list(velocity.shape)}"
            )
        return self._sde.step(
            self.steps, self.latents, velocity, next_sample=self.next_latents, backend=backend
        )

    def to(self, device: torch.device | str) -> Self:
        """This batch with its tensors on `device`."""
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        moved: dict[str, Any] = {name: x.to(device) for name, x in tensors.items()}
        return replace(self, **moved)


class Trajectory:
    """The record of a rollout: each sample's latents, and the log-probs of its noisy steps.

    A scheduler's `rollout` makes and fills it. `batches` and `select` give training batches.
    """

    def __init__(self) -> None:
        self._sde: Sde | None = None
        self._paths: list[Path] = []

    @property
    def num_samples(self) -> int:
        """How many samples it holds."""
        return len(self._paths)

    @property
    def timesteps(self) -> Tensor:
        """The whole schedule's timesteps, in float32 on the CPU."""
        return torch.tensor(self._recorded_sde().timesteps, dtype=torch.float32, device="cpu")

    def stochastic_steps(self, sample: int = 0) -> list[int]:
        """The steps of this sample that had noise, and so can be replayed."""
        self._recorded_sde()
        return list(self._paths[check_integer("sample", sample, 0, self.num_samples - 1)].actions)

    def select(self, samples: Indices, steps: Indices) -> Transitions:
        """A batch with one row for each pair of a sample and a step.

        Args:
            samples, steps: sequences or tensors of one length. A single number is broadcast.

        Raises:
            ValueError: if a step had no noise, and so has no log-prob.
        """
        sde, pairs = self._recorded_sde(), self._pairs(samples, steps)
        for sample, step in pairs:
            if step not in self._paths[sample].actions:
                raise ValueError(
                    f"step {step} of sample {sample} had no noise, so it has no log-prob to "
                    f"replay; its stochastic steps are {self.stochastic_steps(sample)}"
                )
        latents = self._latents(pairs)
        actions = [self._paths[sample].actions[step] for sample, step in pairs]
        velocity, next_latents, logprob = map(torch.stack, zip(*actions, strict=True))
        sample_ids, step_ids = zip(*pairs, strict=True)
        return Transitions(
            _sent(sample_ids, torch.int64, latents.device),
            _sent(step_ids, torch.int64, latents.device),
            _sent([sde.timesteps[step] for step in step_ids], torch.float32, latents.device),
            latents,
            velocity,
            next_latents,
            logprob,
            sde,
        )

    def batches(
        self, size: int, *, shuffle: torch.Generator | None = None
    ) -> Iterator[Transitions]:
        """Every stochastic step once, `size` rows at a time: sample by sample, or shuffled."""
        self._recorded_sde()
        size = check_integer("size", size, 1, 2**31)
        pairs = [(at, step) for at, path in enumerate(self._paths) for step in path.actions]
        if not pairs:
            raise ValueError("no step of this trajectory had noise, so there is none to replay")
        if shuffle is not None:
            if not isinstance(shuffle, torch.Generator):
                raise TypeError(f"shuffle must be a torch.Generator, got {type(shuffle).__name__}")
            order = torch.randperm(len(pairs), generator=shuffle, device=shuffle.device)
            pairs = [pairs[at] for at in order.tolist()]
        starts = range(0, len(pairs), size)
        return (self.select(*zip(*pairs[at : at + size], strict=True)) for at in starts)

    def latents(self, samples: Indices, steps: Indices) -> Tensor:
        """The latents before these steps, with or without noise. Pairs are made as in `select`."""
        self._recorded_sde()
        return self._latents(self._pairs(samples, steps))

    def to(self, device: torch.device | str) -> "Trajectory":
        """This trajectory with its tensors on `device`, such as the CPU to save GPU memory."""
        paths = [
            Path(
                {step: latent.to(device) for step, latent in latents.items()},
                {step: Action(*(x.to(device) for x in each)) for step, each in actions.items()},
            )
            for latents, actions in self._paths
        ]
        return _made(self._recorded_sde(), paths)

    @staticmethod
    def cat(trajectories: Iterable["Trajectory"]) -> "Trajectory":
        """Joins rollouts with no copy, and numbers their samples in order. Windows may differ."""
        parts = list(trajectories)
        if not parts or not all(isinstance(part, Trajectory) for part in parts):
            raise TypeError("trajectories must hold one Trajectory or more, and nothing else")
        expected = parts[0]._traits()
        for at, part in enumerate(parts):
            for name, value in part._traits().items():
                if value != expected[name]:
                    raise ValueError(
                        f"trajectories must agree in {name}: the first has {expected[name]}, and "
                        f"number {at} has {value}"
                    )
        return _made(parts[0]._recorded_sde(), [path for part in parts for path in part._paths])

    def _recorded_sde(self) -> Sde:
        if self._sde is None:
            raise RuntimeError(
                "this trajectory is empty: its scheduler took no step inside `rollout`. Run the "
                "pipeline in the `with` block, with that scheduler as its own"
            )
        return self._sde

    def _traits(self) -> dict[str, Any]:
        """What samples must share to be replayed in one batch."""
        sde = self._recorded_sde()
        latent = next(iter(self._paths[0].latents.values()))
        return {"the latents' shape": list(latent.shape), "device": latent.device} | sde._asdict()

    def _pairs(self, samples: Indices, steps: Indices) -> list[tuple[int, int]]:
        sample_ids = _listed("samples", samples, self.num_samples)
        step_ids = _listed("steps", steps, len(self._recorded_sde().timesteps))
        if len(sample_ids) == 1:
            sample_ids *= len(step_ids)
        elif len(step_ids) == 1:
            step_ids *= len(sample_ids)
        elif len(sample_ids) != len(step_ids):
            raise ValueError(
                f"steps must be one number or have one for each of the {len(sample_ids)} samples, "
                f"got {len(step_ids)}"
            )
        pairs = list(zip(sample_ids, step_ids, strict=True))
        for sample, step in pairs:
            if step not in (taken := self._paths[sample].latents):
                raise ValueError(f"sample {sample} never took step {step}; it took {list(taken)}")
        return pairs

    def _latents(self, pairs: list[tuple[int, int]]) -> Tensor:
        return torch.stack([self._paths[sample].latents[step] for sample, step in pairs])


def _made(sde: Sde, paths: list[Path]) -> Trajectory:
    trajectory = Trajectory()
    trajectory._sde, trajectory._paths = sde, paths
    return trajectory


def _listed(name: str, indices: Any, count: int) -> list[int]:
    values = indices.tolist() if hasattr(indices, "tolist") else indices
    listed = list(values) if isinstance(values, Iterable) else [values]
    if not listed:
        raise ValueError(f"{name} is empty")
    return [check_integer(name, value, 0, count - 1) for value in listed]


def _sent(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    host = torch.tensor(values, dtype=dtype, device="cpu")
    return host.to(device, non_blocking=device.type == "cuda")
