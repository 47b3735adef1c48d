"""The CUDA backend: hands tensors and sizes to the kernels in csrc/."""

import importlib

from torch import Tensor

from samebits.core.cuda import DTYPE_CODES, Fields, launch, rows_fields
from samebits.sigma_h3.batch import Batch, as_batch, is_per_sample, update_batch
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
from samebits.sigma_h3.contract import FORMS, KINDS, SCHEDULE_TILE, noise_parameter

_C = importlib.import_module("samebits.sigma_h3._C")


def build_schedule(call: Points, out: Table) -> None:
    last, counts = call.num_points - 1, None
    if out.length is not None and last >= SCHEDULE_TILE:
        counts = out.length.new_empty(last // SCHEDULE_TILE)
    launch(
        _C.build_schedule,
        out.sigmas,
        points={"count": call.num_points, "step": -1 / last, "a": call.shift, "b": call.shift - 1},
        out={
            "sigmas": out.sigmas,
            "timesteps": out.timesteps,
            "length": out.length,
            "tile_counts": counts,
        },
    )


def update(call: Update, out: Updated) -> None:
    if call.sample.numel() == 0:
        return
    batch = update_batch(call, (call.sample, call.velocity, call.noise))
    sample, velocity, noise = map(rows_fields, batch.inputs)
    launch(
        _C.update,
        call.sample,
        batch=_batch(batch),
        rule=_rule(call),
        sample=sample,
        velocity=velocity,
        noise=noise,
        out=_output(out.result),
    )


def update_backward(call: UpdateGrad, out: UpdateGrads) -> None:
    if call.grad.numel() == 0:
        return
    batch = update_batch(call, (call.grad,))
    launch(
        _C.update_backward,
        call.grad,
        batch=_batch(batch),
        rule=_rule(call),
        grad=rows_fields(batch.inputs[0]),
        grad_sample=_output(out.grad_sample),
        grad_velocity=_output(out.grad_velocity),
        grad_noise=_output(out.grad_noise),
    )


def transition(call: Transition, out: Scored) -> None:
    if call.sample.numel() == 0:
        return
    noise_or_next = call.next_sample if call.noise is None else call.noise
    batch = as_batch(call.sample.shape, 1, (call.sample, call.velocity, noise_or_next))
    sample, velocity, given = map(rows_fields, batch.inputs)
    launch(
        _C.transition,
        call.sample,
        batch=_batch(batch),
        sde=_sde(call),
        sample=sample,
        velocity=velocity,
        given=given,
        out={
            "drawn": _output(out.drawn),
            "logprob": out.logprob,
            "mean": out.mean,
            "std": out.std,
            "tile_sums": out.mean.new_empty(batch.tiles),
        },
    )


def transition_backward(call: TransitionGrad, out: TransitionGrads) -> None:
    if call.mean.numel() == 0:
        return
    residual = (None, None) if call.grad_logprob is None else (call.scored, call.mean)
    batch = as_batch(call.mean.shape, 1, (*residual, call.grad_mean))
    scored, mean, grad_mean = map(rows_fields, batch.inputs)
    launch(
        _C.transition_backward,
        call.mean,
        batch=_batch(batch),
        sde=_sde(call),
        scored=scored,
        mean=mean,
        grad_mean=grad_mean,
        grad_logprob=call.grad_logprob,
        grad_sample=_output(out.grad_sample),
        grad_velocity=_output(out.grad_velocity),
    )


def _batch(batch: Batch) -> Fields:
    return {"samples": batch.samples, "size": batch.size, "dense": batch.dense}


def _output(tensor: Tensor | None) -> Fields | None:
    return None if tensor is None else {"data": tensor, "dtype": DTYPE_CODES[tensor.dtype]}


def _steps(call: Update | UpdateGrad | Transition | TransitionGrad) -> Fields:
    sigmas, indices = call.sigmas, call.indices
    return {
        "sigmas": sigmas,
        "count": 0 if sigmas is None else sigmas.numel() - 1,
        "indices": indices,
        "is_int64": indices is not None and indices.itemsize == 8,
        "per_sample": is_per_sample(indices),
        "index": call.step_index if indices is None else 0,
    }


def _rule(call: Update | UpdateGrad) -> Fields:
    return {
        "form": FORMS.index(call.form),
        "sample_dtype": DTYPE_CODES[call.sample_dtype],
        "steps": _steps(call),
        "timesteps": {
            "values": call.timesteps,
            "per_sample": is_per_sample(call.timesteps),
            "sample_weight": call.timestep,
            "noise_weight": 1 - call.timestep,
        },
    }


def _sde(call: Transition | TransitionGrad) -> Fields:
    level = noise_parameter(call.kind, call.noise_level)
    return {"kind": KINDS.index(call.kind), "level": level, "steps": _steps(call)}
