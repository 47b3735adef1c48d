"""What `samebits bench` times.

Each contender draws a token and scores it. As their random numbers differ, they return and are
compared by the cutoff alone.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Benchmark, Inputs, Traffic
from samebits.logprob import sample
from samebits.logprob.benchmarks import QWEN_VOCABULARY


def _inputs(rows: int, options: dict[str, Any], device: torch.device) -> Inputs:
    return {
        "logits": torch.randn(rows, QWEN_VOCABULARY, dtype=torch.bfloat16, device=device).mul_(3),
        "seeds": torch.arange(rows, device=device),
        "positions": torch.arange(rows, device=device),
        "temperature": 0.7,
        **options,
    }


def _run(logits: Tensor, **options: Any) -> Tensor:
    return sample(logits, **options).cutoff


def _eager(
    logits: Tensor, temperature: float, top_k: int | None = None, top_p: float = 1.0, **_: Any
) -> Tensor:
    z = logits.float()
    cutoff = z.new_full((len(z), 1), -math.inf)
    if top_k or top_p < 1:
        ranked = z.topk(top_k).values if top_k else z.sort(descending=True).values
        total = (z / temperature).masked_fill(z < ranked[:, -1:], -math.inf).logsumexp(-1, True)
        short = (ranked / temperature - total).exp().cumsum(-1) < top_p
        cutoff = ranked.gather(1, short[:, :-1].sum(1, keepdim=True))
        z = z.masked_fill(z < cutoff, -math.inf)
    logprobs = (z / temperature).log_softmax(-1)
    tokens = (logprobs.exp() / torch.empty_like(z).exponential_()).argmax(-1, keepdim=True)
    # The log-prob takes part in the result, or a compiler would drop the draw.
    return torch.where(logprobs.gather(1, tokens) <= 0, cutoff, math.nan)[:, 0]


def _benchmark(kind: str, rows: int, **options: Any) -> Benchmark:
    return Benchmark(
        f"{kind} {rows}x{QWEN_VOCABULARY} bfloat16",
        _run,
        partial(_inputs, rows, options),
        _eager,
        Traffic(rows * QWEN_VOCABULARY * 2, 0),
        small=rows <= 8,
    )


BENCHMARKS = [
    _benchmark("no filter", 128),
    _benchmark("top-k, top-p", 128, top_k=50, top_p=0.9),
    _benchmark("top-p", 128, top_p=0.9),
    _benchmark("no filter", 1),
    _benchmark("top-k, top-p", 1, top_k=50, top_p=0.9),
]
