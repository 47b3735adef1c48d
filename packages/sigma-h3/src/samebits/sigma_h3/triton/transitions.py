"""`sde_step`: one pass over the tiles, then a small one over their sums."""

from typing import Any

import triton.language as tl

from samebits.core.numerics.triton import divide, log, rounded, tree_sum
from samebits.core.triton import Kernel, RowsArgument
from samebits.sigma_h3 import contract
from samebits.sigma_h3.batch import as_batch
from samebits.sigma_h3.calls import Scored, Transition, TransitionGrad, TransitionGrads
from samebits.sigma_h3.triton.coefficients import gaussian, interval_arguments, load_interval
from samebits.sigma_h3.triton.tiles import TILE, VECTOR, batch_arguments, load, program_tile, store

_LANES = tl.constexpr(contract.LANES)
_HALF_LOG_TWO_PI = tl.constexpr(contract.HALF_LOG_TWO_PI)


def transition(call: Transition, out: Scored) -> None:
    if call.sample.numel() == 0:
        return
    given = call.next_sample if call.noise is None else call.noise
    batch = as_batch(call.sample.shape, 1, (call.sample, call.velocity, given))
    shared = _sde_arguments(call) | {"tile_sums": out.mean.new_empty(batch.tiles)}
    inputs = batch_arguments(batch, "sample", "velocity", "given")
    _transition((batch.tiles,), **inputs, **shared, drawn=out.drawn, means=out.mean)
    _logprob((batch.samples,), **shared, size=batch.size, logprob=out.logprob, stds=out.std)


def transition_backward(call: TransitionGrad, out: TransitionGrads) -> None:
    if call.mean.numel() == 0:
        return
    residual = (None, None) if call.grad_logprob is None else (call.scored, call.mean)
    batch = as_batch(call.mean.shape, 1, (*residual, call.grad_mean))
    _transition_backward(
        (batch.tiles,),
        **batch_arguments(batch, "next_sample", "mean", "grad_mean"),
        **_sde_arguments(call),
        **out._asdict(),
        grad_logprob=call.grad_logprob,
    )


def _sde_arguments(call: Transition | TransitionGrad) -> dict[str, Any]:
    return interval_arguments(call) | {
        "level": contract.noise_parameter(call.kind, call.noise_level),
        "is_flow": int(call.kind == "flow_grpo"),
        "IS_CPS": call.kind == "cps",
    }


@Kernel
def _transition(
    sample: RowsArgument,
    velocity: RowsArgument,
    given: RowsArgument,
    drawn: tl.tensor,
    means: tl.tensor,
    tile_sums: tl.tensor,
    size: tl.int64,
    width: tl.int64,
    sigmas: tl.tensor,
    steps: tl.int64,
    indices: tl.tensor,
    index: tl.int64,
    stride: tl.int32,
    level: tl.float32,
    is_flow: tl.int32,
    IS_CPS: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: samples x tiles. A program stores a tile of the mean and of the next sample.

    It also stores the tile's sum of (next - mean)^2. `given` is the noise, or in a replay the
    next sample.
    """
    tile = program_tile(size, width, ALIGNED)
    x, v = load(sample, tile, DENSE, ALIGNED), load(velocity, tile, DENSE, ALIGNED)
    y = load(given, tile, DENSE, ALIGNED)
    interval = load_interval(sigmas, steps, indices, index, tile.sample * stride)
    sample_coeff, velocity_coeff, std = gaussian(interval, level, is_flow, IS_CPS)
    mean = sample_coeff * x + velocity_coeff * v
    store(means, tile, mean, ALIGNED)
    if drawn is not None:
        y = rounded(mean + std * y, drawn.dtype.element_ty)
        store(drawn, tile, y, ALIGNED)
    vector_sums = tree_sum((y - mean) * (y - mean))
    tl.store(tile_sums + tl.program_id(0) + tl.arange(0, 1), tree_sum(vector_sums[None, :]))


@Kernel
def _logprob(
    tile_sums: tl.tensor,
    logprob: tl.tensor,
    stds: tl.tensor,
    size: tl.int64,
    sigmas: tl.tensor,
    steps: tl.int64,
    indices: tl.tensor,
    index: tl.int64,
    stride: tl.int32,
    level: tl.float32,
    is_flow: tl.int32,
    IS_CPS: tl.constexpr,
) -> None:
    """Grid: one program a sample. It adds the tiles' sums, and stores the log-prob and std."""
    sample, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(size, TILE)
    interval = load_interval(sigmas, steps, indices, index, sample * stride)
    _, _, std = gaussian(interval, level, is_flow, IS_CPS)
    lanes = tl.zeros((_LANES,), tl.float64)
    for step in range(tl.cdiv(tiles, _LANES)):
        tile = step * _LANES + tl.arange(0, _LANES)
        sums = tl.load(tile_sums + sample * tiles + tile, mask=tile < tiles, other=0.0)
        lanes += sums.to(tl.float64)
    std64 = std.to(tl.float64)
    quadratic = tree_sum(lanes[None, :]) / (2.0 * size.to(tl.float64) * (std64 * std64))
    result = (0.0 - quadratic) - (log(std64) + _HALF_LOG_TWO_PI)
    tl.store(logprob + sample + tl.arange(0, 1), result.to(tl.float32))
    tl.store(stds + sample, std)


@Kernel
def _transition_backward(
    next_sample: RowsArgument,
    mean: RowsArgument,
    grad_mean: RowsArgument,
    grad_logprob: tl.tensor,
    grad_sample: tl.tensor,
    grad_velocity: tl.tensor,
    size: tl.int64,
    width: tl.int64,
    sigmas: tl.tensor,
    steps: tl.int64,
    indices: tl.tensor,
    index: tl.int64,
    stride: tl.int32,
    level: tl.float32,
    is_flow: tl.int32,
    IS_CPS: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: samples x tiles. A program stores a tile of each gradient that isn't None.

    Both are multiples of g, the mean's whole gradient.
    """
    tile = program_tile(size, width, ALIGNED)
    g = tl.zeros((TILE // VECTOR, VECTOR), tl.float32)
    from_mean = g if grad_mean is None else load(grad_mean, tile, DENSE, ALIGNED)
    if grad_logprob is not None:
        residual = load(next_sample, tile, DENSE, ALIGNED) - load(mean, tile, DENSE, ALIGNED)
    interval = load_interval(sigmas, steps, indices, index, tile.sample * stride)
    sample_coeff, velocity_coeff, std = gaussian(interval, level, is_flow, IS_CPS)
    if grad_logprob is not None:
        grad = tl.load(grad_logprob + tile.sample)
        residual_coeff = divide(grad, size.to(tl.float32) * (std * std))
        g = tl.where(grad == 0, g, residual_coeff * residual)
    g += from_mean
    store(grad_sample, tile, sample_coeff * g, ALIGNED)
    store(grad_velocity, tile, velocity_coeff * g, ALIGNED)
