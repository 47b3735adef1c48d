"""Seeded inputs for the cases, benchmarks and tests, and SDPA in the form of `attention`."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.core.testing import integers, normal


def sample(
    rows: Sequence[int],
    keys: int | None = None,
    heads: tuple[int, int] = (4, 2),
    size: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
    *,
    sinks: bool = False,
) -> dict[str, Tensor]:
    """`rows` is `(B, T)`, or `(T,)` for a packed call. `heads` are q's, and then those of k."""
    key_shape = (*rows[:-1], rows[-1] if keys is None else keys, heads[1], size)
    inputs = {
        "q": normal((*rows, heads[0], size), seed, dtype=dtype),
        "k": normal(key_shape, seed + 1, dtype=dtype),
        "v": normal(key_shape, seed + 2, dtype=dtype),
    }
    if sinks:
        inputs["sinks"] = normal(heads[:1], seed + 3, std=2.0, dtype=dtype)
    return inputs


def offsets(lengths: Sequence[int], first: int = 0) -> Tensor:
    return torch.tensor(list(accumulate(lengths, initial=first)), dtype=torch.int32)


def in_pages(
    k: Sequence[Tensor], v: Sequence[Tensor], page_size: int = 16, seed: int = 0
) -> dict[str, Tensor]:
    """`paged_attention`'s cache for sequences of `[L, G, D]`, in shuffled pages.

    Unused rows of the pool are NaN, and unused entries of the table are -1.
    """
    counts = [math.ceil(len(x) / page_size) for x in k]
    order = integers((sum(counts) + 1,), seed, high=2**62).argsort().to(k[0].device)
    table = order.new_full((len(k), max(counts) + 1), -1, dtype=torch.int32)
    pools = k[0].new_full((2, len(order), page_size, *k[0].shape[1:]), math.nan)
    for at, pages in enumerate(order[1:].split(counts)):
        table[at, : len(pages)] = pages
        numbers = torch.arange(len(k[at]), device=order.device)
        pools[:, pages[numbers // page_size], numbers % page_size] = torch.stack([k[at], v[at]])
    return {
        "key_pages": pools[0],
        "value_pages": pools[1],
        "block_table": table,
        "kv_lengths": table.new_tensor([len(x) for x in k]),
    }


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = True, window: int | None = None, **options: Any
) -> Tensor:
    """For a batch. `options` are SDPA's."""
    queries, keys, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    if window is not None or (causal and queries not in (1, keys)):
        numbers = torch.arange(keys, device=q.device)
        distance = numbers[keys - queries :, None] - numbers
        options["attn_mask"] = (distance >= 0) & (distance < (window or keys))
    if "attn_mask" in options:  # then no fused kernel takes grouped heads
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    return functional.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        is_causal=causal and queries > 1 and "attn_mask" not in options,
        enable_gqa=k.shape[2] != q.shape[2],
        **options,
    ).transpose(1, 2)
