"""What `samebits bench` times, and how it calls the peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Benchmark, Inputs, Peer, Traffic
from samebits.logprob import (
    log_softmax,
    logprob_and_entropy,
    partial_stats,
    selected_logprob,
    token_stats,
)

QWEN_VOCABULARY = 151936


def _inputs(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Inputs:
    return {
        "logits": torch.randn(rows, width, dtype=dtype, device=device).mul_(3),
        "targets": torch.randint(width, (rows,), device=device),
    }


def _eager(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, targets[:, None])[:, 0]


def _all_statistics(logits: Tensor, targets: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    stats = token_stats(logits, targets, backend=backend)
    return stats.logprob, stats.entropy


def _eager_with_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    rows = logits.float().log_softmax(-1)
    return rows.gather(-1, targets[:, None])[:, 0], -(rows.exp() * rows).sum(-1)


def _eight_shards(logits: Tensor, targets: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Every rank's reading, one after the other, and one rank's merge."""
    width = logits.shape[-1] // 8
    shards = [
        partial_stats(shard, targets, vocab_offset=rank * width, backend=backend)
        for rank, shard in enumerate(logits.split(width, -1))
    ]
    stats = shards[0].merge([shard.message for shard in shards])
    return stats.logprob, stats.entropy


def _whole_rows(logits: Tensor, targets: Tensor, backend: str) -> Tensor:
    return log_softmax(logits, backend=backend)


def _eager_whole_rows(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32)


def _trl(outputs: int | slice) -> Callable[..., Any]:
    from trl.kernels.logprob_entropy import selective_log_softmax_and_entropy

    return lambda logits, targets: selective_log_softmax_and_entropy(logits, targets)[outputs]


def _negated(loss: Tensor) -> Tensor:
    """A view, so that a peer's forward isn't charged for another kernel."""
    return torch._neg_view(loss)


def _fla() -> Callable[..., Any]:
    from fla.modules.fused_cross_entropy import cross_entropy_loss

    return lambda logits, targets: _negated(cross_entropy_loss(logits, targets)[0])


def _liger() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return lambda logits, targets: _negated(liger_cross_entropy(logits, targets, reduction="none"))


def _quack() -> Callable[..., Any]:
    from quack.cross_entropy import cross_entropy

    return lambda logits, targets: _negated(cross_entropy(logits, targets, reduction="none"))


def _benchmark(
    kind: str, rows: int, width: int = QWEN_VOCABULARY, dtype: torch.dtype = torch.bfloat16
) -> Benchmark:
    size = rows * width * dtype.itemsize
    forward, backward = Traffic(size, 0), Traffic(size, size)
    run: Callable[..., Any]
    eager: Callable[..., Any]
    if kind == "selected":
        run, eager = selected_logprob, _eager
        peers = {
            "TRL": Peer(partial(_trl, 0)),
            "FLA": Peer(_fla),
            "Liger": Peer(_liger, overwrites_inputs=True),
            "quack": Peer(_quack),
        }
    elif kind in ("with entropy", "all statistics"):
        run = logprob_and_entropy if kind == "with entropy" else _all_statistics
        eager = _eager_with_entropy
        peers = {"TRL": Peer(partial(_trl, slice(2)))}
    else:
        run, eager, peers = _whole_rows, _eager_whole_rows, {}
        forward, backward = Traffic(size, rows * width * 4), Traffic(size + rows * width * 4, size)
    return Benchmark(
        f"{kind} {rows}x{width} {str(dtype).removeprefix('torch.')}",
        run,
        partial(_inputs, rows, width, dtype),
        eager,
        forward,
        backward,
        differentiable=("logits",),
        peers=peers,
        small=rows <= 8,
    )


BENCHMARKS = [
    _benchmark("selected", 4096),
    _benchmark("with entropy", 4096),
    _benchmark("all statistics", 4096),
    _benchmark("selected", 8),
    _benchmark("selected", 8192, 50257),  # GPT-2: no row is aligned
    _benchmark("selected", 2048, dtype=torch.float32),
    _benchmark("whole rows", 1024),
    Benchmark(
        f"8 shards 4096x{QWEN_VOCABULARY} bfloat16",
        _eight_shards,
        partial(_inputs, 4096, QWEN_VOCABULARY, torch.bfloat16),
        _eager_with_entropy,
        Traffic(4096 * QWEN_VOCABULARY * 2, 0),
        compiled=False,
    ),
]
