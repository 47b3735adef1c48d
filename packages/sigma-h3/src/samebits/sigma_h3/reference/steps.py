"""The steps and their gradients, in float32 with every rounding spelled out."""

from collections.abc import Iterable

import torch
from torch import Tensor

from samebits.core.numerics.reference import divide, log, tree_sum
from samebits.sigma_h3.calls import (
    Scored,
    Transition,
    TransitionGrad,
    TransitionGrads,
    Update,
    Updated,
    UpdateGrad,
    UpdateGrads,
)
from samebits.sigma_h3.contract import HALF_LOG_TWO_PI, LANES, QUAD, TILE
from samebits.sigma_h3.reference.coefficients import gaussian_of, rounded, weights_of


def update(call: Update, out: Updated) -> None:
    reach, a, b = _lined_up(weights_of(call), call.sample)
    second = call.noise if call.velocity is None else call.velocity
    assert second is not None
    x, y = call.sample.float(), second.float()
    common = torch.promote_types(call.sample.dtype, second.dtype)
    if call.form == "scale_noise":
        noise_dtype = second.dtype if call.timesteps is None else common
        result = rounded(a * x, call.sample.dtype) + rounded(b * y, noise_dtype)
    elif call.form == "blend":
        result = a * x + b * rounded(x + rounded(reach * y, common), common)
    else:
        result = x + reach * y
        if call.noise is not None:
            result = a * result + b * call.noise.float()
    out.result.copy_(result)


def update_backward(call: UpdateGrad, out: UpdateGrads) -> None:
    reach, a, b = _lined_up(weights_of(call), call.grad)
    slopes = (a + b, b * reach, b) if call.form == "blend" else (a, a * reach, b)
    _write_scaled(out, slopes, call.grad.float())


def transition(call: Transition, out: Scored) -> None:
    if call.sample.numel() == 0:
        return
    gaussian = gaussian_of(call)
    sample_weight, velocity_weight, std = _lined_up(gaussian, call.sample)
    out.mean.copy_(sample_weight * call.sample.float() + velocity_weight * call.velocity.float())
    scored = call.next_sample
    if call.noise is not None and out.drawn is not None:
        scored = out.drawn.copy_(out.mean + std * call.noise.float())
    assert scored is not None
    residual = (scored.float() - out.mean).reshape(len(scored), -1)
    wide = gaussian.std.double()
    misfit = _sum_rows(residual * residual) / (2.0 * residual.shape[1] * (wide * wide))
    out.logprob.copy_((0.0 - misfit) - (log(wide) + HALF_LOG_TWO_PI))
    out.std.copy_(gaussian.std)


def transition_backward(call: TransitionGrad, out: TransitionGrads) -> None:
    *slopes, std = _lined_up(gaussian_of(call), call.mean)
    grad = torch.zeros_like(call.mean)
    if call.grad_logprob is not None:
        (upstream,) = _lined_up([call.grad_logprob], call.mean)
        pull = divide(upstream, std * std * float(call.mean.shape[1:].numel()))
        grad = torch.where(upstream == 0, grad, pull * (call.scored.float() - call.mean))
    _write_scaled(out, slopes, grad + (0.0 if call.grad_mean is None else call.grad_mean))


def _sum_rows(squares: Tensor) -> Tensor:
    tile_sums = tree_sum(tree_sum(_cut(_cut(squares, TILE), QUAD)))
    first, *others = _cut(tile_sums.double(), LANES).unbind(1)
    return tree_sum(sum(others, start=first))


def _cut(values: Tensor, width: int) -> Tensor:
    """Pads the last dimension with zeros, and splits it into `[n, width]`."""
    padded = torch.nn.functional.pad(values, (0, -values.shape[-1] % width))
    return padded.unflatten(-1, (-1, width))


def _lined_up(factors: Iterable[Tensor], like: Tensor) -> list[Tensor]:
    return [x.reshape(x.shape + (1,) * (like.ndim - x.ndim)) for x in factors]


def _write_scaled(targets: Iterable[Tensor | None], slopes: Iterable[Tensor], grad: Tensor) -> None:
    for target, slope in zip(targets, slopes, strict=True):
        if target is not None:
            target.copy_(slope * grad)
