"""`step` and `scale_noise`: copies with arithmetic on the way."""

from typing import Any

import torch
import triton.language as tl

from samebits.core.numerics.triton import rounded
from samebits.core.triton import TRITON_DTYPES, Kernel, RowsArgument
from samebits.sigma_h3.batch import is_per_sample, update_batch
from samebits.sigma_h3.calls import Update, Updated, UpdateGrad, UpdateGrads
from samebits.sigma_h3.triton.coefficients import (
    interval_arguments,
    interval_of,
    noising_weights,
    step_weights,
)
from samebits.sigma_h3.triton.tiles import batch_arguments, load, store, this_tile


def update(call: Update, out: Updated) -> None:
    if call.sample.numel() == 0:
        return
    batch = update_batch(call, (call.sample, call.velocity, call.noise))
    second = call.velocity_dtype or call.noise_dtype or call.sample_dtype
    # PyTorch's type for the second term, where a Python number doesn't take part in promotion.
    if call.form != "scale_noise" or call.timesteps is not None:
        second = torch.promote_types(call.sample_dtype, second)
    _update(
        (batch.tiles,),
        **batch_arguments(batch, "sample", "velocity", "noise"),
        **_rule_arguments(call),
        result=out.result,
        SECOND=TRITON_DTYPES[second],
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
        "of_sample": call.timestep,
        "of_noise": 1 - call.timestep,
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
    of_sample: tl.float32,
    of_noise: tl.float32,
    FORM: tl.constexpr,
    DTYPE: tl.constexpr,
    SECOND: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: samples x tiles. A program writes one tile of the result."""
    tile = this_tile(size, width, ALIGNED)
    x = load(sample, tile, DENSE, ALIGNED)
    if noise is not None:
        n = load(noise, tile, DENSE, ALIGNED)
    if FORM == "scale_noise":
        _, a, b = noising_weights(timesteps, of_sample, of_noise, tile.sample * stride, DTYPE)
        x = rounded(a * x, DTYPE) + rounded(b * n, SECOND)
    else:
        v = load(velocity, tile, DENSE, ALIGNED)
        interval = interval_of(sigmas, steps, indices, index, tile.sample * stride)
        reach, a, b = step_weights(interval, FORM, DTYPE)
        if FORM == "blend":
            x = a * x + b * rounded(x + rounded(reach * v, SECOND), SECOND)
        elif FORM == "velocity":
            x = x + reach * v
        else:
            x = a * (x + reach * v) + b * n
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
    of_sample: tl.float32,
    of_noise: tl.float32,
    FORM: tl.constexpr,
    DTYPE: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: samples x tiles. A program writes one tile of each gradient that is wanted."""
    tile = this_tile(size, width, ALIGNED)
    g = load(grad, tile, DENSE, ALIGNED)
    if FORM == "scale_noise":
        reach, a, b = noising_weights(timesteps, of_sample, of_noise, tile.sample * stride, DTYPE)
    else:
        interval = interval_of(sigmas, steps, indices, index, tile.sample * stride)
        reach, a, b = step_weights(interval, FORM, DTYPE)
    store(grad_sample, tile, (a + b if FORM == "blend" else a) * g, ALIGNED)
    store(grad_velocity, tile, (b if FORM == "blend" else a) * reach * g, ALIGNED)
    store(grad_noise, tile, b * g, ALIGNED)
