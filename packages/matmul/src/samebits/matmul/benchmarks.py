"""What `samebits bench` times. "eager" is cuBLAS through `F.linear`, or `torch._grouped_mm`."""

from functools import partial

import torch
from torch import Tensor

from samebits.core.suite import Benchmark, Inputs, Traffic
from samebits.core.testing import normal
from samebits.matmul import grouped_linear, linear, oracle

ROWS = (1, 16, 64, 256, 1024, 8192)
FEWEST_TRAINING_ROWS = 1024
# N x K: Qwen3-8B's joined q, k and v, output, joined gate and up, and down; Qwen3-0.6B's down.
WEIGHTS = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288), (1024, 3072))
# Qwen3-30B-A3B's experts: joined gate and up, and down.
EXPERTS, EXPERTS_PER_TOKEN = 128, 8
EXPERT_WEIGHTS = ((1536, 2048), (2048, 768))
TOKENS = (1, 64, 8192)


def _inputs(m: int, weight_shape: tuple[int, ...], device: torch.device) -> Inputs:
    k = weight_shape[-1]
    weight = torch.randn(weight_shape, dtype=torch.bfloat16, device=device)
    return {"x": torch.randn(m, k, dtype=torch.bfloat16, device=device), "weight": weight * k**-0.5}


def _routed(tokens: int) -> Tensor:
    """The offsets after a random router."""
    chosen = normal((tokens, EXPERTS), seed=tokens).topk(EXPERTS_PER_TOKEN).indices
    counts = chosen.flatten().bincount(minlength=EXPERTS)
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


def _grouped_inputs(tokens: int, n: int, k: int, device: torch.device) -> Inputs:
    inputs = _inputs(tokens * EXPERTS_PER_TOKEN, (EXPERTS, n, k), device)
    return inputs | {"offsets": _routed(tokens).to(device)}


def _grouped_mm(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(x, weight.mT, offsets[1:])


def _dense(m: int, n: int, k: int) -> Benchmark:
    read, written, trains = 2 * (m + n) * k, 2 * m * n, m >= FEWEST_TRAINING_ROWS
    return Benchmark(
        f"linear {m}x{n}x{k} bfloat16",
        linear,
        partial(_inputs, m, (n, k)),
        oracle.linear,
        Traffic(read, written),
        Traffic(read + written, read) if trains else None,
        differentiable=("x", "weight") if trains else (),
        small=m <= 16 and n <= 1024,
        compiled=False,
    )


def _grouped(tokens: int, n: int, k: int) -> Benchmark:
    m, trains = tokens * EXPERTS_PER_TOKEN, tokens >= FEWEST_TRAINING_ROWS
    used = round(EXPERTS * (1 - (1 - EXPERTS_PER_TOKEN / EXPERTS) ** tokens))  # on average
    read, written = 2 * (m + used * n) * k, 2 * m * n
    return Benchmark(
        f"grouped {tokens} tokens {EXPERTS}x{n}x{k} bfloat16",
        grouped_linear,
        partial(_grouped_inputs, tokens, n, k),
        _grouped_mm,
        Traffic(read, written),
        Traffic(read + written, read) if trains else None,
        differentiable=("x", "weight") if trains else (),
        compiled=False,
    )


BENCHMARKS = [
    *(_dense(m, n, k) for n, k in WEIGHTS for m in ROWS),
    *(_grouped(tokens, n, k) for n, k in EXPERT_WEIGHTS for tokens in TOKENS),
]
