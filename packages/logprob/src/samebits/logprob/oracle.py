"""The same functions in plain PyTorch, independent of the contract. Give them float64 logits."""

import math
from typing import Any

import torch
from torch import Tensor


def log_softmax(logits: Tensor, *, mask: Tensor | None = None, **options: Any) -> Tensor:
    rows = _scaled(logits, **options).log_softmax(-1)[..., : options.get("vocab_size")]
    rows = torch.nn.functional.pad(rows, (0, logits.shape[-1] - rows.shape[-1]), value=-math.inf)
    return rows if mask is None else torch.where(mask[..., None], rows, 0.0)


def token_stats(
    logits: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    ids = targets.long() if targets.ndim == logits.ndim else targets.long()[..., None]
    scored = ids != ignore_index if mask is None else (ids != ignore_index) & mask[..., None]
    live = scored.any(-1)
    z = _scaled(torch.where(live[..., None], logits, 0.0), **options)
    rows = z.log_softmax(-1)
    logprob = torch.where(scored, rows.gather(-1, ids.where(scored, 0)), 0.0)
    p = rows.exp()
    entropy = -(p * rows.clamp(min=-1e4)).sum(-1)
    # Through the largest logit, as the gradient of torch.logsumexp loses ties between huge ones.
    best = z.argmax(-1, keepdim=True)
    logsumexp = (z.gather(-1, best) - rows.gather(-1, best))[..., 0]
    stats = (entropy, logsumexp, p.square().sum(-1))
    return logprob.view(targets.shape), *(torch.where(live, stat, 0.0) for stat in stats)


def selected_logprob(logits: Tensor, targets: Tensor, **options: Any) -> Tensor:
    return token_stats(logits, targets, **options)[0]


def _scaled(
    logits: Tensor,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    masked = logits == -math.inf
    if vocab_size is not None:
        masked = masked | (torch.arange(logits.shape[-1], device=logits.device) >= vocab_size)
    z = logits.masked_fill(masked, 0.0)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    z = z / (temperature[..., None] if isinstance(temperature, Tensor) else temperature)
    return z.masked_fill(masked, -math.inf)
