"""The same functions in plain PyTorch, in the inputs' dtype. The tests give them float64."""

import math
from typing import Any

import torch
from torch import Tensor


def route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    experts: Tensor | None = None,
    **selection: Any,
) -> tuple[Tensor, Tensor]:
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    if experts is None:
        experts = _select(scores.detach(), k, **selection)
    valid = (experts >= 0) & (experts < logits.shape[-1])
    weights = scores.gather(-1, experts.long() * valid) * valid
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scale, experts


def dispatch(x: Tensor, experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    kept = (experts >= 0) & (experts < num_experts)
    buckets, sources = experts.where(kept, num_experts).flatten().sort(stable=True)
    rows = x.reshape(-1, x.shape[-1])[sources // experts.shape[-1]]
    offsets = torch.searchsorted(buckets, torch.arange(num_experts + 1, device=x.device))
    order = sources.argsort().view(experts.shape)
    return rows * (buckets < num_experts)[:, None], offsets, order.where(kept, ~order)


def combine(rows: Tensor, weights: Tensor, order: Tensor) -> Tensor:
    terms = rows[torch.maximum(order, ~order)] * (weights * (order >= 0))[..., None]
    return terms.sum(-2).to(rows.dtype)


def _select(
    keys: Tensor,
    k: int,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
) -> Tensor:
    if bias is not None:
        keys = keys + bias
    if groups > 1:
        grouped = keys.unflatten(-1, (groups, -1))
        totals = grouped.topk(2 if group_score == "top2" else 1).values.sum(-1)
        places = totals.argsort(descending=True, stable=True).argsort()
        keys = grouped.masked_fill((places >= top_groups)[..., None], -math.inf).flatten(-2)
    return keys.argsort(descending=True, stable=True)[..., :k]
