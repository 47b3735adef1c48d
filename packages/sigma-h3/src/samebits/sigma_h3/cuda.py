"""The CUDA backend: hands pointers and sizes to the kernels in csrc/."""

import importlib
from typing import Any

from torch import Tensor

from samebits.core.cuda import DTYPE_CODES, pointer, rows_struct, stream_struct
from samebits.sigma_h3.batch import as_batch, is_per_sample, update_batch
from samebits.sigma_h3.calls import (
    Points,
    Scored,
    Table,
    Transition,
    TransitionGrad,
    TransitionGrads,
    Update,
    Updated,
    UpdateGrad,
    UpdateGrads,
)
from samebits.sigma_h3.contract import FORMS, KINDS, SCHEDULE_TILE

_C = importlib.import_module("samebits.sigma_h3._C")


def build_schedule(call: Points, out: Table) -> None:
    last, counts = call.num_points - 1, None
    if out.length is not None and last >= SCHEDULE_TILE:
        counts = out.length.new_empty(last // SCHEDULE_TILE)
    _C.build_schedule(
        (call.num_points, -1 / last, call.shift, call.shift - 1),
        (out.sigmas.data_ptr(), out.timesteps.data_ptr(), pointer(out.length), pointer(counts)),
        stream_struct(out.sigmas),
    )


def update(call: Update, out: Updated) -> None:
    if call.sample.numel() == 0:
        return
    batch = update_batch(call, (call.sample, call.velocity, call.noise))
    _C.update(
        batch[:3],
        _rule_struct(call),
        *map(rows_struct, batch.inputs),
        _output_struct(out.result),
        stream_struct(call.sample),
    )


def update_backward(call: UpdateGrad, out: UpdateGrads) -> None:
    if call.grad.numel() == 0:
        return
    batch = update_batch(call, (call.grad,))
    _C.update_backward(
        batch[:3],
        _rule_struct(call),
        *map(rows_struct, batch.inputs),
        *map(_output_struct, out),
        stream_struct(call.grad),
    )


def transition(call: Transition, out: Scored) -> None:
    if call.sample.numel() == 0:
        return
    given = call.next_sample if call.noise is None else call.noise
    batch = as_batch(call.sample.shape, 1, (call.sample, call.velocity, given))
    tile_sums = out.mean.new_empty(batch.tiles)
    _C.transition(
        batch[:3],
        _sde_struct(call),
        *map(rows_struct, batch.inputs),
        (_output_struct(out.drawn), *map(pointer, (out.logprob, out.mean, out.std, tile_sums))),
        stream_struct(call.sample),
    )


def transition_backward(call: TransitionGrad, out: TransitionGrads) -> None:
    if call.mean.numel() == 0:
        return
    residual = (None, None) if call.grad_logprob is None else (call.scored, call.mean)
    batch = as_batch(call.mean.shape, 1, (*residual, call.grad_mean))
    _C.transition_backward(
        batch[:3],
        _sde_struct(call),
        *map(rows_struct, batch.inputs),
        pointer(call.grad_logprob),
        *map(_output_struct, out),
        stream_struct(call.mean),
    )


def _output_struct(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), DTYPE_CODES[tensor.dtype])


def _steps_struct(call: Update | UpdateGrad | Transition | TransitionGrad) -> tuple[int, ...]:
    sigmas, indices = call.sigmas, call.indices
    table = (0, 0) if sigmas is None else (sigmas.data_ptr(), sigmas.numel() - 1)
    if indices is None:
        return *table, 0, False, False, call.step_index
    return *table, indices.data_ptr(), indices.itemsize == 8, is_per_sample(indices), 0


def _rule_struct(call: Update | UpdateGrad) -> tuple[Any, ...]:
    times = pointer(call.timesteps), is_per_sample(call.timesteps), call.timestep, 1 - call.timestep
    return FORMS.index(call.form), DTYPE_CODES[call.sample_dtype], _steps_struct(call), times


def _sde_struct(call: Transition | TransitionGrad) -> tuple[Any, ...]:
    return KINDS.index(call.kind), call.noise_level, _steps_struct(call)
