"""What `samebits bench` times of the head, and how it calls the peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Benchmark, Inputs, Peer, Traffic
from samebits.logprob import linear_logprob, linear_token_stats, project
from samebits.logprob.benchmarks import QWEN_VOCABULARY

DEPTH = 4096
TRL_CHUNK = 32768  # what its trainers pass


def _inputs(rows: int, device: torch.device) -> Inputs:
    weight = torch.randn(QWEN_VOCABULARY, DEPTH, dtype=torch.bfloat16, device=device)
    return {
        "hidden": torch.randn(rows, DEPTH, dtype=torch.bfloat16, device=device),
        "weight": weight.mul_(2 * DEPTH**-0.5),
        "targets": torch.randint(QWEN_VOCABULARY, (rows,), device=device),
    }


def _eager(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return (hidden @ weight.T).float().log_softmax(-1).gather(-1, targets[:, None])[:, 0]


def _with_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    stats = linear_token_stats(hidden, weight, targets, backend=backend)
    return stats.logprob, stats.entropy


def _eager_with_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    rows = (hidden @ weight.T).float().log_softmax(-1)
    return rows.gather(-1, targets[:, None])[:, 0], -(rows.exp() * rows).sum(-1)


def _project(hidden: Tensor, weight: Tensor, targets: Tensor, backend: str) -> Tensor:
    return project(hidden, weight, backend=backend)


def _bare_product(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return hidden @ weight.T


def _trl(*more: str) -> Callable[..., Any]:
    from trl.kernels import ChunkedLogProbFunction

    def run(hidden: Tensor, weight: Tensor, targets: Tensor) -> Any:
        arguments = (hidden, weight, None, targets, 1.0, TRL_CHUNK, None, 1.0, more)
        return ChunkedLogProbFunction.apply(*arguments)[: 1 + len(more)]

    return run


def _cut_cross_entropy() -> Callable[..., Any]:
    from cut_cross_entropy import linear_cross_entropy

    run = partial(linear_cross_entropy, reduction="none", filter_eps=None)  # drop no gradient
    return lambda hidden, weight, targets: -run(hidden, weight, targets)


def _benchmark(kind: str, rows: int, with_backward: bool) -> Benchmark:
    size = (rows + QWEN_VOCABULARY) * DEPTH * 2
    run: Callable[..., Any]
    eager: Callable[..., Any]
    if kind == "selected":
        run, eager = linear_logprob, _eager
        peers = {"TRL": Peer(_trl), "cut-cross-entropy": Peer(_cut_cross_entropy)}
    elif kind == "with entropy":
        run, eager = _with_entropy, _eager_with_entropy
        peers = {"TRL": Peer(partial(_trl, "entropy"))}
    else:
        run, eager, peers = _project, _bare_product, {}
    return Benchmark(
        f"{kind} {rows}x{DEPTH}x{QWEN_VOCABULARY} bfloat16",
        run,
        partial(_inputs, rows),
        eager,
        Traffic(size, rows * QWEN_VOCABULARY * 4 if kind == "project" else 0),
        Traffic(size, size) if with_backward else None,
        differentiable=("hidden", "weight") if with_backward else (),
        peers=peers,
        compiled=False,
    )


BENCHMARKS = [
    _benchmark("selected", 8192, with_backward=True),
    _benchmark("with entropy", 8192, with_backward=False),
    _benchmark("selected", 8, with_backward=False),
    _benchmark("project", 8192, with_backward=False),  # its "eager" is the bare cuBLAS product
    _benchmark("project", 8, with_backward=False),
]
