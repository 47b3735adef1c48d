"""The head in plain PyTorch, independent of the contract. Give it float64 inputs."""

import math
from typing import Any

import torch
from torch import Tensor

from samebits.logprob import oracle


def project(
    hidden: Tensor, weight: Tensor, bias: Tensor | None = None, *, logit_scale: float = 1.0
) -> Tensor:
    return torch.nn.functional.linear(hidden, weight, bias) * logit_scale


def keep_allowed(logits: Tensor, allowed: Tensor | None) -> Tensor:
    if allowed is None:
        return logits
    ids = torch.arange(logits.shape[-1], device=logits.device)
    return logits.masked_fill((allowed[..., None] != ids).all(-2), -math.inf)


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    allowed: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    logits = project(hidden, weight, bias, logit_scale=logit_scale)
    return oracle.token_stats(keep_allowed(logits, allowed), targets, **options)


def linear_logprob(hidden: Tensor, weight: Tensor, targets: Tensor, **options: Any) -> Tensor:
    return linear_token_stats(hidden, weight, targets, **options)[0]
