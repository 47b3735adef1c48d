"""What `samebits bench` times, and how it calls the peer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Benchmark, Inputs, Peer, Traffic
from samebits.linattn.conv import causal_conv1d, oracle

_CHANNELS, _WIDTH = 8192, 4  # Qwen3-Next and Qwen3.5


def _inputs(batch: int, length: int, device: torch.device) -> Inputs:
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    return {"x": random(batch, length, _CHANNELS), "weight": random(_CHANNELS, _WIDTH) / 2}


def _decode_inputs(batch: int, device: torch.device) -> Inputs:
    """A step leaves this state as it is, so that every contender sees the same one."""
    inputs = _inputs(batch, 1, device)
    state = inputs["x"].repeat(1, _WIDTH - 1, 1).mT  # with its channels last, as in vLLM
    return inputs | {"state": state, "slots": torch.arange(batch, device=device)}


def _eager_decode(x: Tensor, weight: Tensor, state: Tensor, slots: Tensor) -> Tensor:
    window = torch.cat([state[slots], x.mT], -1)
    state[slots] = window[..., 1:]
    return torch.nn.functional.silu((window * weight).sum(-1))[:, None]


def _fla() -> Callable[..., Any]:
    from fla.modules.causal_conv1d import causal_conv1d as fla_conv

    return lambda x, weight: fla_conv(x, weight, activation="silu")[0]


def _prefill(batch: int, length: int) -> Benchmark:
    size = 2 * batch * length * _CHANNELS
    return Benchmark(
        f"{batch}x{length}x{_CHANNELS} bfloat16",
        causal_conv1d,
        partial(_inputs, batch, length),
        oracle.causal_conv1d,
        Traffic(size, size),
        Traffic(2 * size, size),
        differentiable=("x", "weight"),
        peers={"FLA": Peer(_fla)},
        small=length <= 32,
    )


def _decode(batch: int) -> Benchmark:
    size = 2 * batch * _WIDTH * _CHANNELS
    return Benchmark(
        f"decode {batch}x1x{_CHANNELS} bfloat16",
        causal_conv1d,
        partial(_decode_inputs, batch),
        _eager_decode,
        Traffic(size, size),
        small=True,
    )


BENCHMARKS = [_prefill(4, 4096), _prefill(1, 32), _decode(32)]
