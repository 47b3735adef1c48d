"""What every backend implements, each as `name(call, out)`.

They are `build_schedule`, `update`, `update_backward`, `transition` and `transition_backward`.
Tensors of the sample's shape may be views; all others are contiguous.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Points(NamedTuple):
    device: torch.device
    num_points: int
    shift: float
    distinct: bool  # known to hold no duplicates


class Table(NamedTuple):
    """Has room for every point. Where duplicates were dropped, the rest is left unwritten."""

    sigmas: Tensor
    timesteps: Tensor
    length: Tensor | None  # int32: the sigmas that stay; None if all do


class Update(NamedTuple):
    """`step`, which has sigmas, or `scale_noise`, which has a timestep."""

    sample: Tensor
    velocity: Tensor | None
    noise: Tensor | None
    sigmas: Tensor | None
    indices: Tensor | None  # int32 or int64, `[]` or `[B]`; replaces `step_index`
    timesteps: Tensor | None  # float32, over the sample's leading dimensions; replaces `timestep`
    step_index: int
    timestep: float
    form: str
    # Backward needs the inputs' dtypes, and not their values.
    sample_dtype: torch.dtype
    velocity_dtype: torch.dtype | None
    noise_dtype: torch.dtype | None
    validate: bool


class Updated(NamedTuple):
    result: Tensor


class UpdateGrad(NamedTuple):
    grad: Tensor
    sigmas: Tensor | None
    indices: Tensor | None
    timesteps: Tensor | None
    step_index: int
    timestep: float
    form: str
    sample_dtype: torch.dtype
    wants_sample: bool
    velocity_dtype: torch.dtype | None  # None if that gradient isn't wanted
    noise_dtype: torch.dtype | None


class UpdateGrads(NamedTuple):
    grad_sample: Tensor | None
    grad_velocity: Tensor | None
    grad_noise: Tensor | None


class Transition(NamedTuple):
    """`sde_step`. It has either `noise` or `next_sample`."""

    sample: Tensor
    velocity: Tensor
    noise: Tensor | None
    next_sample: Tensor | None
    sigmas: Tensor
    indices: Tensor | None
    step_index: int
    kind: str
    noise_level: float
    sample_dtype: torch.dtype
    velocity_dtype: torch.dtype
    validate: bool


class Scored(NamedTuple):
    drawn: Tensor | None  # None in a replay
    logprob: Tensor
    mean: Tensor
    std: Tensor


class TransitionGrad(NamedTuple):
    mean: Tensor
    scored: Tensor
    grad_logprob: Tensor | None
    grad_mean: Tensor | None
    sigmas: Tensor
    indices: Tensor | None
    step_index: int
    kind: str
    noise_level: float
    sample_dtype: torch.dtype | None  # None if that gradient isn't wanted
    velocity_dtype: torch.dtype | None


class TransitionGrads(NamedTuple):
    grad_sample: Tensor | None
    grad_velocity: Tensor | None


def allocate_table(call: Points) -> Table:
    sigmas = torch.empty(call.num_points, dtype=torch.float32, device=call.device)
    length = None if call.distinct else sigmas.new_empty((), dtype=torch.int32)
    return Table(sigmas, sigmas.new_empty(call.num_points - 1), length)


def allocate_updated(call: Update) -> Updated:
    promoted = call.form == "scale_noise" and call.noise_dtype != call.sample_dtype
    return Updated(_like(call.sample, torch.float32 if promoted else call.sample_dtype))


def allocate_update_grads(call: UpdateGrad) -> UpdateGrads:
    dtypes = call.sample_dtype if call.wants_sample else None, call.velocity_dtype, call.noise_dtype
    return UpdateGrads(*(None if dtype is None else _like(call.grad, dtype) for dtype in dtypes))


def allocate_scored(call: Transition) -> Scored:
    drawn = None if call.noise is None else _like(call.sample, call.sample_dtype)
    mean = _like(call.sample, torch.float32)
    return Scored(drawn, mean.new_empty(mean.shape[0]), mean, mean.new_empty(mean.shape[0]))


def allocate_transition_grads(call: TransitionGrad) -> TransitionGrads:
    dtypes = call.sample_dtype, call.velocity_dtype
    return TransitionGrads(*(None if each is None else _like(call.mean, each) for each in dtypes))


def _like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
