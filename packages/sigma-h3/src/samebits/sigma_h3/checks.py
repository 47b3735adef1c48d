"""Checks the steps' arguments, and brings them into the form that backends take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    INTEGERS,
    check_choice,
    check_integer,
    check_number,
    check_plain_tensor,
    check_same_shape,
)
from samebits.sigma_h3.calls import Transition, Update
from samebits.sigma_h3.contract import DIRECTIONS, MIN_TIMESTEP
from samebits.sigma_h3.reference.coefficients import gaussian_of, interval_of
from samebits.sigma_h3.schedules import SigmaSchedule

# Within these bounds, the square of a noise level is a normal float32 number.
_MIN_NOISE_LEVEL, _MAX_NOISE_LEVEL = 1e-18, 1e18


def check_like_sample(name: str, value: Any, sample: Tensor) -> None:
    check_plain_tensor(name, value, FLOATS, sample.device)
    check_same_shape(name, value, "sample", sample)


def checked_position(
    schedule: Any, index: Any, sample: Tensor
) -> tuple[Tensor, Tensor | None, int]:
    """A call's `sigmas`, `indices` and `step_index`."""
    if not isinstance(schedule, SigmaSchedule):
        raise TypeError(f"schedule must be a SigmaSchedule, got {type(schedule).__name__}")
    sigmas = schedule.sigmas
    check_plain_tensor("schedule.sigmas", sigmas, (torch.float32,), sample.device)
    _check_constant("schedule.sigmas", sigmas)
    if sigmas.ndim != 1 or sigmas.shape[0] < 2:
        raise ValueError(f"schedule.sigmas must be [M] with M >= 2, got {list(sigmas.shape)}")
    if not isinstance(index, Tensor):
        return sigmas.contiguous(), None, check_integer("index", index, 0, sigmas.shape[0] - 2)
    check_plain_tensor("index", index, INTEGERS, sample.device)
    if index.ndim and index.shape != sample.shape[:1]:
        raise ValueError(
            f"index must be one number or have one a sample, {list(sample.shape[:1])}; "
            f"got {list(index.shape)}"
        )
    return sigmas.contiguous(), (index if index.itemsize >= 4 else index.int()).contiguous(), 0


def checked_timesteps(timestep: Tensor, sample: Tensor) -> Tensor:
    """Float32, with the sample's leading dimensions as far as the timestep varies."""
    check_plain_tensor("timestep", timestep, (*FLOATS, torch.float64))
    _check_constant("timestep", timestep)
    if timestep.ndim == 0 and timestep.is_cpu:  # as in PyTorch, it goes with any device
        timestep = timestep.float().to(sample.device, non_blocking=sample.is_cuda)
    check_plain_tensor("timestep", timestep, (timestep.dtype,), sample.device)
    shape = tuple(timestep.shape)
    sizes = zip(shape[: sample.ndim], sample.shape[: len(shape)], strict=True)
    if len(shape) > sample.ndim or any(have != 1 and have != want for have, want in sizes):
        raise ValueError(
            f"timestep must match the leading dimensions of sample {list(sample.shape)}, where any "
            f"size may be 1; got {list(shape)}"
        )
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return timestep.float().reshape(shape).expand(sample.shape[: len(shape)]).contiguous()


def checked_noise_level(noise_level: Any, kind: str) -> float:
    if not isinstance(noise_level, (bool, Tensor)) and noise_level == 0:
        raise ValueError("noise_level is 0, and a step with no noise has no log-prob: use `step`")
    most = 1.0 if kind == "cps" else _MAX_NOISE_LEVEL
    return check_number("noise_level", noise_level, _MIN_NOISE_LEVEL, most)


def toward_data(velocity: Tensor, velocity_toward: Any) -> Tensor:
    """Negation is exact, so the two conventions give the same bits."""
    check_choice("velocity_toward", velocity_toward, DIRECTIONS)
    return velocity if velocity_toward == "data" else -velocity


def check_update_values(call: Update) -> None:
    """Reads tensors, so on a GPU it waits, and runs only on request."""
    if not (call.validate or call.sample.is_cpu):
        return
    _check_indices(call)
    times = call.timesteps
    if times is not None and len(bad := times[~((times >= MIN_TIMESTEP) & (times <= 1))]):
        raise ValueError(f"timestep must be between {MIN_TIMESTEP:g} and 1, got {bad[0].item()}")


def check_transition_values(call: Transition) -> None:
    """As `check_update_values`."""
    if not (call.validate or call.sample.is_cpu):
        return
    _check_indices(call)
    bad = gaussian_of(call).std.isnan()
    if not bad.any():
        return
    index, sigma, next_sigma = (values[bad][0].item() for values in interval_of(call))
    if not next_sigma < sigma:
        cause = "sigma doesn't fall (d >= 0)"
    elif next_sigma < 0:
        cause = "sigma falls below 0"
    elif call.kind == "cps" and next_sigma == 0:
        cause = "cps adds no noise on a step to sigma 0"
    elif call.kind == "flow_grpo" and (next_sigma if index == 0 else sigma) >= 1:
        cause = "flow_grpo's noise is unbounded from sigma 1 up"
    else:
        cause = f"at noise_level {call.noise_level} its variance is 0 or infinite in float32"
    raise ValueError(
        f"the step at index {index}, from sigma {sigma} to {next_sigma}, has no log-prob: {cause}"
    )


def check_steps_have_logprobs(
    sigmas: Sequence[float], steps: Sequence[int], kind: str, noise_level: float
) -> None:
    """On the host, so that a rollout on a GPU raises before it starts, and never draws NaN."""
    table = torch.tensor(sigmas, dtype=torch.float32, device="cpu")
    position = table, torch.tensor(steps, device="cpu"), 0
    dtypes = table.dtype, table.dtype
    check_transition_values(
        Transition(table, table, None, None, *position, kind, noise_level, *dtypes, True)
    )


def _check_indices(call: Update | Transition) -> None:
    if call.indices is None or call.sigmas is None:
        return
    last = len(call.sigmas) - 2
    if len(bad := call.indices[(call.indices < 0) | (call.indices > last)]):
        raise ValueError(f"index must be between 0 and {last}, got {bad[0].item()}")


def _check_constant(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, and none is computed for it: detach it")
