"""`step` and `scale_noise`: element-wise and memory-bound."""

from typing import Any

import torch
import triton.language as tl

from samebits.core.numerics.triton import rounded
from samebits.core.triton import TRITON_DTYPES, Kernel, RowsArgument
from samebits.sigma_h3.batch import is_per_sample, update_batch
from samebits.sigma_h3.calls import Update, Updated, UpdateGrad, UpdateGrads
from samebits.sigma_h3.triton.coefficients import (
    interval_arguments,
    load_interval,
    noising_weights,
    step_weights,
)
from samebits.sigma_h3.triton.tiles import batch_arguments, load, program_tile, store


def update(call: Update, out: Updated) -> None:
    if call.sample.numel() == 0:
        return
    batch = update_batch(call, (call.sample, call.velocity, call.noise))
    second = call.velocity_dtype or call.noise_dtype or call.sample_dtype
    # The dtype that PyTorch would give the second term. A Python timestep doesn't promote it.
    if call.form != "scale_noise" or call.timesteps is not None:
        second = torch.promote_types(call.sample_dtype, second)
    _update(
        (batch.tiles,),
        **batch_arguments(batch, "sample", "velocity", "noise"),
        **_rule_arguments(call),
        result=out.result,
        PROMOTED=TRITON_DTYPES[second],
    )


def update_backward(call: UpdateGrad, out: UpdateGrads) -> None:
    if call.grad.numel() == 0:
        return
    batch = update_batch(call, (call.grad,))
    _update_backward(
        (batch.tiles,), **batch_arguments(batch, "grad"), **_rule_arguments(call), **out._asdict()
    )


def _rule_arguments(call: Update | UpdateGrad) -> dict[str, Any]:
    return interval_arguments(call) | {
        "timesteps": call.timesteps,
        "stride": int(is_per_sample(call.indices) or is_per_sample(call.timesteps)),
        "sample_coeff": call.timestep,
        "noise_coeff": 1 - call.timestep,
        "FORM": call.form,
        "DTYPE": TRITON_DTYPES[call.sample_dtype],
    }


@Kernel
def _update(
    sample: RowsArgument,
    velocity: RowsArgument,
    noise: RowsArgument,
    result: tl.tensor,
    size: tl.int64,
    width: tl.int64,
    sigmas: tl.tensor,
    steps: tl.int64,
    indices: tl.tensor,
    index: tl.int64,
    timesteps: tl.tensor,
    stride: tl.int32,
    sample_coeff: tl.float32,
    noise_coeff: tl.float32,
    FORM: tl.constexpr,
    DTYPE: tl.constexpr,
    PROMOTED: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: samples x tiles. A program stores one tile of the result."""
    tile = program_tile(size, width, ALIGNED)
    x = load(sample, tile, DENSE, ALIGNED)
    if noise is not None:
        n = load(noise, tile, DENSE, ALIGNED)
    if FORM == "scale_noise":
        _, a, b = noising_weights(timesteps, sample_coeff, noise_coeff, tile.sample * stride, DTYPE)
        x = rounded(a * x, DTYPE) + rounded(b * n, PROMOTED)
    else:
        v = load(velocity, tile, DENSE, ALIGNED)
        interval = load_interval(sigmas, steps, indices, index, tile.sample * stride)
        dt, a, b = step_weights(interval, FORM, DTYPE)
        if FORM == "blend":
            x = a * x + b * rounded(x + rounded(dt * v, PROMOTED), PROMOTED)
        elif FORM == "velocity":
            x = x + dt * v
        else:
            x = a * (x + dt * v) + b * n
    store(result, tile, x, ALIGNED)


@Kernel
def _update_backward(
    grad: RowsArgument,
    grad_sample: tl.tensor,
    grad_velocity: tl.tensor,
    grad_noise: tl.tensor,
    size: tl.int64,
    width: tl.int64,
    sigmas: tl.tensor,
    steps: tl.int64,
    indices: tl.tensor,
    index: tl.int64,
    timesteps: tl.tensor,
    stride: tl.int32,
    sample_coeff: tl.float32,
    noise_coeff: tl.float32,
    FORM: tl.constexpr,
    DTYPE: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: samples x tiles. A program stores a tile of each gradient that isn't None."""
    tile = program_tile(size, width, ALIGNED)
    g = load(grad, tile, DENSE, ALIGNED)
    if FORM == "scale_noise":
        dt, a, b = noising_weights(
            timesteps, sample_coeff, noise_coeff, tile.sample * stride, DTYPE
        )
    else:
        interval = load_interval(sigmas, steps, indices, index, tile.sample * stride)
        dt, a, b = step_weights(interval, FORM, DTYPE)
    store(grad_sample, tile, (a + b if FORM == "blend" else a) * g, ALIGNED)
    store(grad_velocity, tile, (b if FORM == "blend" else a) * dt * g, ALIGNED)
    store(grad_noise, tile, b * g, ALIGNED)
