"""Measures how far a trainer's log-probs lie from those that the sampler recorded."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    INTEGERS,
    check_number,
    check_same_shape,
    check_tensor,
)


@dataclass(frozen=True)
class Drift:
    """How far training's log-probs lie from the rollout's, as `drift_report` measures it.

    Below, `d` is `training - rollout` for each token, in float64. Shares are from 0 to 1.

    Attributes:
        tokens: how many tokens were compared.
        differing: the share of them whose `d` isn't 0.
        largest: the largest `abs(d)`.
        kl: the mean of `exp(d) - 1 - d`, which estimates KL(rollout || training).
        clipped: the share whose ratio `exp(d)` lies outside PPO's clipping range.
    """

    tokens: int
    differing: float
    largest: float
    kl: float
    clipped: float

    def __str__(self) -> str:
        return (
            f"{self.differing:.2%} of {self.tokens} log-probs differ, by at most "
            f"{self.largest:.3g}; KL {self.kl:.3g}; {self.clipped:.2%} clipped"
        )


def drift_report(
    rollout: Tensor,
    training: Tensor,
    *,
    mask: Tensor | None = None,
    clip: float | tuple[float, float] = 0.2,
) -> Drift:
    """Compares two sets of log-probs of the same sampled tokens.

    Equal infinities agree. A NaN counts as differing and clipped, and makes `largest` and `kl` NaN.

    Args:
        rollout, training: of one shape, in any float dtypes and on any devices.
        mask: of that shape too. Tokens where it is zero are left out, whatever they hold.
        clip: PPO's range is from `1 - clip` to `1 + clip`. A pair gives the lower and the upper.
    """
    floats = (*FLOATS, torch.float64)
    check_tensor("rollout", rollout, floats)
    check_tensor("training", training, floats)
    if mask is not None:
        check_tensor("mask", mask, (torch.bool, *INTEGERS, *floats))
    for name, tensor in (("training", training), ("mask", mask)):
        if tensor is not None:
            check_same_shape(name, tensor, "rollout", rollout)
    bounds = clip if isinstance(clip, tuple | list) else (clip, clip)
    if len(bounds) != 2:
        raise ValueError(f"clip must be a number or a pair, got {clip!r}")
    below, above = (check_number("clip", bound, 0.0, math.inf) for bound in bounds)

    before, after = (x.detach().cpu().double() for x in (rollout, training))
    d = torch.where(after == before, 0.0, after - before)
    d = d.flatten() if mask is None else d[mask.cpu() != 0]
    if d.numel() == 0:
        raise ValueError(f"{'rollout' if mask is None else 'mask'} leaves no token to compare")
    excess = d.expm1()  # the ratio, less 1
    return Drift(
        tokens=d.numel(),
        differing=int((d != 0).sum()) / d.numel(),
        largest=float(d.abs().max()),
        kl=float(torch.where(d.isposinf(), d, excess - d).mean()),
        clipped=int((~((excess >= -below) & (excess <= above))).sum()) / d.numel(),
    )
