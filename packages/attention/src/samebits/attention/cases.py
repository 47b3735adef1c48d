"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits.attention import attention, oracle, paged_attention
from samebits.attention.benchmarks import BENCHMARKS
from samebits.attention.contract import ATTENTION
from samebits.attention.samples import in_pages, offsets, sample
from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite

_BF16, _FP16 = torch.bfloat16, torch.float16
_HEADS = (2, 1)
_STEP = ((1, 600), (20, 150), (1, 16))  # queries and keys


def _case(
    name: str, inputs: Callable[[], Inputs], dtype: torch.dtype = _BF16, **options: Any
) -> Case:
    example, eps = inputs(), torch.finfo(dtype).eps
    by_sequence = tuple(key for key in example if key != "sinks")
    return Case(
        name,
        partial(attention, **options),
        inputs,
        differentiable=tuple(key for key, x in example.items() if x.is_floating_point()),
        batched=by_sequence if example["q"].ndim == 4 and len(example["q"]) > 1 else (),
        oracle=Oracle(
            partial(oracle.attention, **options), Bound("relative", eps), Bound("relative", 2 * eps)
        ),
    )


def _packed() -> Inputs:
    return sample((80,), None, _HEADS, 256, _FP16, 10) | {"cu_seqlens": offsets([5, 0, 70])}


def _padded() -> Inputs:
    ranges = torch.tensor([[9, 40], [0, 25]], dtype=torch.int32)
    return sample((2, 40), None, _HEADS, seed=15, sinks=True) | {"key_range": ranges}


def _paged() -> Inputs:
    queries, keys = zip(*_STEP, strict=True)
    q, k, v = sample((sum(queries),), sum(keys), _HEADS, 128, seed=20).values()
    return {"q": q, **in_pages(k.split(keys), v.split(keys)), "cu_seqlens": offsets(queries)}


def _unpaged(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    cu_seqlens: Tensor,
) -> Tensor:
    keys = kv_lengths.tolist()
    k, v = (
        torch.cat([x[:n] for x, n in zip(pool[block_table].flatten(1, 2), keys, strict=True)])
        for pool in (key_pages, value_pages)
    )
    return attention(q, k, v, cu_seqlens=cu_seqlens, cu_seqlens_k=offsets(keys).to(q.device))


CASES = [
    _case("causal bf16", partial(sample, (2, 12), None, _HEADS, seed=1)),
    _case("two segments bf16", partial(sample, (1, 20), 600, _HEADS, 128, seed=5)),
    _case("packed fp16, not causal", _packed, _FP16, causal=False),
    _case("padded bf16 with options", _padded, window=20, softcap=3.0),
    Case(
        "paged bf16",
        paged_attention,
        _paged,
        oracle=Oracle(oracle.paged_attention, Bound("relative", torch.finfo(_BF16).eps)),
        same_as=_unpaged,
    ),
]

SUITE = Suite(
    ATTENTION, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"), tensor_cores=True
)
