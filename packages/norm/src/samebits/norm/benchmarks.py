"""What `samebits bench` times, and how it calls the peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from samebits import norm
from samebits.core.suite import Benchmark, Inputs, Peer, Traffic
from samebits.norm import oracle

# Each function's inputs, and how many tensors of x's size forward and backward read and write.
_KINDS = {
    "rms_norm": (("x", "weight"), (1, 1), (2, 1)),
    "layer_norm": (("x", "weight", "bias"), (1, 1), (2, 1)),
    "add_rms_norm": (("x", "residual", "weight"), (2, 2), (3, 1)),
    "gated_rms_norm": (("x", "gate", "weight"), (2, 1), (3, 2)),
}


def _inputs(names: tuple[str, ...], rows: int, width: int, device: torch.device) -> Inputs:
    shapes = {name: (width,) if name in ("weight", "bias") else (rows, width) for name in names}
    return {name: torch.randn(shapes[name], dtype=torch.bfloat16, device=device) for name in names}


def _quack() -> Callable[..., Any]:
    from quack.rmsnorm import rmsnorm

    return lambda x, weight: rmsnorm(x, weight, eps=1e-6)


def _benchmark(function: str, rows: int, width: int) -> Benchmark:
    names, *passes = _KINDS[function]
    forward, backward = (Traffic(*(2 * rows * width * count for count in each)) for each in passes)
    return Benchmark(
        f"{function} {rows}x{width} bfloat16",
        getattr(norm, function),
        partial(_inputs, names, rows, width),
        getattr(oracle, function),
        forward,
        backward,
        differentiable=names,
        peers={"quack": Peer(_quack)} if function == "rms_norm" else {},
        small=rows <= 1024,
    )


# The gated norm runs on each of a token's 32 heads.
BENCHMARKS = [
    _benchmark("rms_norm", 16384, 4096),
    _benchmark("rms_norm", 524288, 128),
    _benchmark("layer_norm", 16384, 4096),
    _benchmark("add_rms_norm", 16384, 4096),
    _benchmark("gated_rms_norm", 16384 * 32, 128),
    _benchmark("rms_norm", 32, 4096),
    _benchmark("layer_norm", 32, 4096),
    _benchmark("add_rms_norm", 32, 4096),
    _benchmark("gated_rms_norm", 32 * 32, 128),
]
