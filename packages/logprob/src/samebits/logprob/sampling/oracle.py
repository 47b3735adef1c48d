"""Sampling in plain PyTorch, by a sort. It shares only the random numbers with the contract."""

import math

import torch
from torch import Tensor

from samebits.logprob.contract import GROUP
from samebits.logprob.sampling.philox import uniforms


def sample(
    logits: Tensor,
    *,
    seeds: Tensor,
    positions: int | Tensor,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> tuple[Tensor, ...]:
    """For float64 logits, whose rows each have a distribution."""

    def column(values: float | Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        values = torch.as_tensor(values, dtype=dtype, device=logits.device)
        return values.expand(logits.shape[:-1])[..., None]

    greedy = column(temperature) == 0
    divisor = torch.where(greedy, 1.0, column(temperature)).double()
    lowest = cutoff(logits, divisor, column(top_k, torch.int64), column(top_p), column(min_p))
    lowest = lowest.masked_fill(greedy, -math.inf)
    whole = (logits / divisor).log_softmax(-1)
    kept = whole.masked_fill(logits < lowest, -math.inf).log_softmax(-1)

    p = torch.nn.functional.pad(kept.exp(), (0, -logits.shape[-1] % GROUP))
    first, second = uniforms(column(seeds, torch.int64), column(positions, torch.int64))
    group = _quantile(p.unflatten(-1, (-1, GROUP)).sum(-1), first) * GROUP
    inside = p.gather(-1, group + torch.arange(GROUP, device=p.device))
    tokens = torch.where(greedy, logits.argmax(-1, True), group + _quantile(inside, second))
    results = (tokens, whole.gather(-1, tokens), kept.gather(-1, tokens), lowest)
    return tuple(result[..., 0] for result in results)


def cutoff(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    """The options and the result are `[..., 1]`."""
    ranked, width = logits.sort(descending=True).values, logits.shape[-1]
    lowest = ranked.gather(-1, (top_k - 1).clamp(0, width - 1))
    lowest = lowest.masked_fill((top_k <= 0) | (top_k >= width), -math.inf)
    p = (ranked / temperature).masked_fill(ranked < lowest, -math.inf).softmax(-1)
    last = (p.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=width - 1)
    lowest = torch.where(top_p < 1, lowest.maximum(ranked.gather(-1, last)), lowest)
    return lowest.maximum(ranked[..., :1] + temperature * min_p.to(logits.dtype).log())


def _quantile(p: Tensor, uniform: Tensor) -> Tensor:
    sums = p.cumsum(-1)
    return (sums <= uniform * sums[..., -1:]).sum(-1, keepdim=True)
