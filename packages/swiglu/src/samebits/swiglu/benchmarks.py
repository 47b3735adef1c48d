"""What `samebits bench` times, and how it calls the peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Benchmark, Inputs, Peer, Traffic
from samebits.swiglu import oracle, packed_swiglu, silu, swiglu

GPT_OSS: dict[str, Any] = {"alpha": 1.702, "up_offset": 1.0, "limit": 7.0}

_PACKED: dict[str, dict[str, Any]] = {
    "halves": {},
    "interleaved": {"interleaved": True},
    "gpt-oss": {"interleaved": True, **GPT_OSS},
}


def _inputs(names: tuple[str, ...], rows: int, width: int, device: torch.device) -> Inputs:
    return {name: torch.randn(rows, width, dtype=torch.bfloat16, device=device) for name in names}


def _eager_gpt_oss(gate_up: Tensor) -> Tensor:
    """With plain clamps, which are faster than the oracle's."""
    limit = GPT_OSS["limit"]
    gate, up = gate_up[..., ::2].clamp(max=limit), gate_up[..., 1::2].clamp(-limit, limit)
    return oracle.swiglu(gate, up, alpha=GPT_OSS["alpha"], up_offset=GPT_OSS["up_offset"])


def _liger() -> Callable[..., Any]:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return lambda gate, up: LigerSiLUMulFunction.apply(gate, up)


def _liger_halves() -> Callable[..., Any]:
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    return lambda gate_up: LigerFusedGateUpSiLUMulFunction.apply(gate_up)


def _fla() -> Callable[..., Any]:
    from fla.modules.activations import swiglu as fla_swiglu

    return lambda gate, up: fla_swiglu(gate, up)


def _benchmark(kind: str, rows: int, width: int = 12288) -> Benchmark:
    """`width` is the result's."""
    run: Callable[..., Any]
    eager: Callable[..., Any]
    names: tuple[str, ...]
    peers, input_width = {}, width
    if kind == "silu":
        run, eager, names = silu, oracle.silu, ("x",)
    elif kind in _PACKED:
        run = partial(packed_swiglu, **_PACKED[kind])
        eager = partial(oracle.packed_swiglu, **_PACKED[kind])
        eager = _eager_gpt_oss if kind == "gpt-oss" else eager
        names, input_width = ("gate_up",), 2 * width
        if kind == "halves":
            peers = {"Liger": Peer(_liger_halves)}
    else:
        run = swiglu if kind == "separate" else partial(swiglu, rounding="eager")
        eager, names = oracle.swiglu, ("gate", "up")
        peers = {"Liger": Peer(_liger, overwrites_inputs=True), "FLA": Peer(_fla)}
    result_bytes, input_bytes = 2 * rows * width, 2 * rows * input_width * len(names)
    return Benchmark(
        f"{kind} {rows}x{width} bfloat16",
        run,
        partial(_inputs, names, rows, input_width),
        eager,
        Traffic(input_bytes, result_bytes),
        Traffic(input_bytes + result_bytes, input_bytes),
        differentiable=names,
        peers=peers,
        small=rows <= 8,
    )


BENCHMARKS = [
    _benchmark("separate", 8192),
    _benchmark("separate", 8),
    _benchmark("eager rounding", 8192),
    _benchmark("halves", 8192),
    _benchmark("halves", 8),
    _benchmark("halves", 131072, 768),  # the experts of Qwen3-30B-A3B
    _benchmark("interleaved", 8192),
    _benchmark("gpt-oss", 32768, 2880),
    _benchmark("silu", 8192),
]
