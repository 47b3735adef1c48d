"""The same functions in plain PyTorch. On float64 inputs they are the exact answer."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_MOST_SCORES = 2**25  # at a time, with gradients too


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_range: Tensor | None = None,
    query_range: Tensor | None = None,
    dropped_keys: Tensor | None = None,  # which changes only the rounding
    **options: Any,
) -> Tensor:
    result = torch.zeros_like(q)
    if cu_seqlens is not None:
        key_offsets = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
        rows, q, k, v = (x.flatten(end_dim=-3) for x in (result, q, k, v))
        for queries, keys in zip(_slices(cu_seqlens), _slices(key_offsets), strict=True):
            rows[queries] = one_sequence(q[queries], k[keys], v[keys], **options)
        return rows.view(result.shape)
    if query_range is None and key_range is not None and options.get("causal", True):
        query_range = (key_range - (k.shape[1] - q.shape[1])).clamp(min=0)
    for b in range(len(q)):
        queries, keys = (
            slice(None) if x is None else slice(*x[b].tolist()) for x in (query_range, key_range)
        )
        result[b, queries] = one_sequence(q[b, queries], k[b, keys], v[b, keys], **options)
    return result


def paged_attention(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Tensor:
    rows = q.flatten(end_dim=-3)
    if cu_seqlens is None:
        cu_seqlens = torch.arange(len(q) + 1) * math.prod(q.shape[1:-2])
    result = torch.zeros_like(rows)
    for queries, pages, length in zip(_slices(cu_seqlens), block_table, kv_lengths, strict=True):
        used = pages[: math.ceil(length / key_pages.shape[1])]
        k, v = (pool[used].flatten(0, 1)[:length] for pool in (key_pages, value_pages))
        result[queries] = one_sequence(rows[queries], k, v, **options)
    return result.view(q.shape)


def one_sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """q is `[T, H, D]`, and k and v are `[L, G, D]`."""

    def attend(q: Tensor, positions: Tensor) -> Tensor:
        grouped = q.unflatten(1, (k.shape[1], -1)) * (scale or q.shape[2] ** -0.5)
        logits = torch.einsum("tgrd,lgd->grtl", grouped, k)
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        if causal:
            distance = positions[:, None] - torch.arange(len(k), device=q.device)
            hidden = (distance < 0) | (distance >= (window or len(k)))
            logits = logits.masked_fill(hidden, -math.inf)
        # Without a sink, the least number takes the softmax of a query that sees no key.
        logits = functional.pad(logits, (0, 1), value=torch.finfo(q.dtype).min)
        if sinks is not None:
            logits[..., -1] = sinks.view(k.shape[1], -1, 1)
        weights = logits.softmax(-1)[..., :-1]
        return torch.einsum("grtl,lgd->tgrd", weights, v).flatten(1, 2)

    positions = torch.arange(len(k) - len(q), len(k), device=q.device)
    rows = max(_MOST_SCORES // max(q.shape[1] * len(k), 1), 1)
    if len(q) <= rows:
        return attend(q, positions)
    pieces = zip(q.split(rows), positions.split(rows), strict=True)
    return torch.cat([checkpoint(attend, *piece, use_reentrant=False) for piece in pieces])


def _slices(offsets: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(offsets.tolist())]
