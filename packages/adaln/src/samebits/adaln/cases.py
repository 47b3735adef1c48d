"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits.adaln import adaln, gated_residual, gated_residual_modulate, modulate, oracle
from samebits.adaln.benchmarks import BENCHMARKS
from samebits.adaln.contract import ADALN
from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.core.testing import integers, normal

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
Shape = tuple[int, int, int]


def bound(dtype: torch.dtype, roundings: int = 1) -> Bound:
    """Half a unit in the last place for each rounding to `dtype`, and float32's own error."""
    return Bound("relative", roundings * torch.finfo(dtype).eps / 2 + 1e-6)


def _qwen(shape: Shape, dtype: torch.dtype, seed: int, indexed: bool, **options: Any) -> Inputs:
    """An indexed modulation is `[B, 2, 3H]` here, so that it can be cut by sample."""
    batch, length, width = shape
    rows = (batch, 2) if indexed else (batch,)
    inputs = {
        "x": normal(shape, seed, std=2.0, dtype=dtype),
        "modulation": normal((*rows, 3 * width), seed + 1, dtype=dtype),
    }
    if indexed:
        inputs["index"] = integers((batch, length), seed + 2, high=2).int()
    return inputs | options


def _bank_major(function: Callable[..., Any], x: Tensor, modulation: Tensor, **options: Any) -> Any:
    return function(x, modulation.transpose(0, 1).flatten(0, 1), **options)


def _general(
    shape: Shape, rows: tuple[int, ...], seed: int, banks: int = 0, **arguments: Any
) -> Inputs:
    """Each argument that is a dtype becomes a tensor of that type."""
    shapes = dict.fromkeys(("x", "residual", "branch"), shape) | {"weight": shape[2:]}
    for at, (name, dtype) in enumerate(arguments.items()):
        if isinstance(dtype, torch.dtype):
            arguments[name] = normal(shapes.get(name, (*rows, shape[2])), seed + at, dtype=dtype)
    if banks:
        arguments["index"] = integers(shape[:2], seed + 9, high=banks)
    return arguments


def _wan(shape: Shape, frames: int, seed: int) -> Inputs:
    modulation = normal((shape[0], frames, 6, shape[2]), seed + 1)
    return {"x": normal(shape, seed, dtype=_BF16), "modulation": modulation, "sublayer": 1}


def _special() -> Inputs:
    """Rows that are constant, far from 0, subnormal, -0, overflowing and not finite."""
    inputs = _qwen((7, 1, 64), _FP32, 90, indexed=False)
    x = inputs["x"]
    x[0], x[1], x[2], x[3], x[4] = 0.1, x[1] * 0.05 + 100, x[2] * 2.0**-130, -0.0, x[4] * 2.0**100
    x[5, 0, 9], x[6, 0, 63] = math.inf, math.nan
    inputs["modulation"][3, :64] = -0.0
    return inputs


def _case(
    name: str, function: Callable[..., Any], inputs: Callable[[], Inputs], limit: Bound | None
) -> Case:
    tensors = {key: value for key, value in inputs().items() if isinstance(value, Tensor)}
    run, exact = function, getattr(oracle, function.__name__)
    shared = {"weight"}
    if "index" in tensors and function is adaln:
        run, exact = partial(_bank_major, run), partial(_bank_major, exact)
    elif "index" in tensors and tensors["scale"].ndim == 2:
        shared |= {"gate", "scale", "shift"}
    differentiable = tuple(key for key in tensors if key != "index")
    batched = tuple(key for key in tensors if key not in shared and len(tensors[key]) > 1)
    return Case(name, run, inputs, differentiable, batched, limit and Oracle(exact, limit, limit))


def _all(dtype: torch.dtype, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), dtype)


_FUSED = "residual branch gate scale shift weight"
CASES = [
    _case("shared bf16", adaln, partial(_qwen, (2, 3, 3072), _BF16, 1, False), bound(_BF16)),
    _case("indexed bf16", adaln, partial(_qwen, (2, 3, 48), _BF16, 10, True), bound(_BF16)),
    _case("tiled fp32", adaln, partial(_qwen, (2, 67, 8), _FP32, 20, True), bound(_FP32)),
    _case(
        "sequential fp32",
        adaln,
        partial(_qwen, (1, 35, 8), _FP32, 20, True, grad_order="sequential"),
        bound(_FP32),
    ),
    _case(
        "eager fp16 odd",
        adaln,
        partial(_qwen, (2, 2, 1001), _FP16, 30, False, rounding="eager", eps=1e-5),
        bound(_FP16, 4),
    ),
    _case(
        "rms table bf16",
        modulate,
        partial(_general, (2, 3, 5376), (3,), 40, 3, **_all(_BF16, "x scale weight"), norm="rms"),
        bound(_BF16),
    ),
    _case(
        "per token mixed",
        modulate,
        partial(_general, (2, 3, 40), (2, 3), 50, x=_BF16, **_all(_FP32, "scale shift weight")),
        bound(_BF16),
    ),
    _case(
        "residual fp16",
        gated_residual,
        partial(_general, (2, 3, 264), (2, 1), 60, **_all(_FP16, "residual branch gate")),
        bound(_FP16),
    ),
    _case(
        "fused bf16",
        gated_residual_modulate,
        partial(_general, (2, 3, 72), (2,), 70, 2, **_all(_BF16, _FUSED), norm="rms"),
        bound(_BF16, 4),
    ),
    _case(  # wide enough for the audit to see spills, if Triton gives each thread the whole row
        "fused layer bf16",
        gated_residual_modulate,
        partial(_general, (2, 2, 520), (2,), 80, **_all(_BF16, _FUSED)),
        bound(_BF16, 4),
    ),
    _case("six tables a frame", adaln, partial(_wan, (2, 6, 16), 3, 100), bound(_BF16)),
    _case(
        "fused frames fp32",
        gated_residual_modulate,
        partial(_general, (2, 6, 8), (2, 2), 110, **_all(_FP32, _FUSED)),
        bound(_FP32, 4),
    ),
    _case(
        "own indexed rows bf16",
        gated_residual_modulate,
        partial(_general, (2, 4, 72), (2, 3), 120, 3, **_all(_BF16, _FUSED), norm="rms"),
        bound(_BF16, 4),
    ),
    _case("special rows", adaln, _special, None),
]

SUITE = Suite(ADALN, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"))
