"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

import math
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.core.testing import integers, normal
from samebits.moe import combine, dispatch, ops, oracle, route
from samebits.moe.benchmarks import BENCHMARKS, DEEPSEEK_V3
from samebits.moe.contract import MOE

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32


def _bound(dtype: torch.dtype, roundings: int = 1) -> Bound:
    return Bound("relative", roundings * torch.finfo(dtype).eps / 2 + 16 * 2.0**-24)


def _ids(shape: tuple[int, ...], count: int, seed: int) -> Tensor:
    """With repeats, and some out of range on each side."""
    return integers(shape, seed, high=count + 2) - 1


def _route(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, k: int, *extras: str, **options: Any
) -> Case:
    def inputs() -> Inputs:
        made = {
            "bias": normal(shape[-1:], k + 1, std=0.1),
            "experts": _ids((*shape[:-1], k), shape[-1], k + 2).int(),
        }
        return {"logits": normal(shape, k, std=2.0, dtype=dtype)} | {x: made[x] for x in extras}

    out_dtype = options.pop("out_dtype", _FP32)
    exact = Oracle(partial(oracle.route, k=k, **options), _bound(out_dtype), _bound(dtype))
    batched = ("logits", "experts") if "experts" in extras else ("logits",)
    run = partial(route, k=k, out_dtype=out_dtype, **options)
    return Case(f"route {name}", run, inputs, ("logits",), batched, exact)


def _extreme_logits() -> Inputs:
    """A row for each pair of special values, with the first twice."""
    values = torch.tensor([-0.0, 1e-40, -95.0, 3e38, -math.inf, math.inf, math.nan])
    logits = normal((len(values), len(values), 8), 40)
    logits[..., 1] = logits[..., 6] = values[:, None]
    logits[..., 3] = values
    return {"logits": logits.flatten(0, 1)}


def _tokens(shape: tuple[int, ...], dtype: torch.dtype, k: int, count: int) -> Inputs:
    return {"x": normal(shape, 50, dtype=dtype), "experts": _ids((*shape[:-1], k), count, 51)}


def _dispatch(name: str, shape: tuple[int, ...], dtype: torch.dtype, k: int, count: int) -> Case:
    exact = Oracle(partial(oracle.dispatch, num_experts=count), Bound("absolute", 0), _bound(dtype))
    inputs = partial(_tokens, shape, dtype, k, count)
    return Case(f"dispatch {name}", partial(dispatch, num_experts=count), inputs, ("x",), (), exact)


def _combine(
    name: str, shape: tuple[int, int], dtype: torch.dtype, k: int, of: torch.dtype
) -> Case:
    def inputs() -> Inputs:
        tokens, width = shape
        return {
            "rows": normal((tokens * k, width), 60, dtype=dtype),
            "weights": normal((tokens, k), 61, dtype=of),
            "order": oracle.dispatch(**_tokens((tokens, 1), dtype, k, 6), num_experts=6)[2].int(),
        }

    exact = Oracle(oracle.combine, _bound(dtype), _bound(dtype))
    return Case(f"combine {name}", combine, inputs, ("rows", "weights"), (), exact)


def _there_and_back(functions: ModuleType, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    rows, _, order = functions.dispatch(x, experts, 6)
    return functions.combine(rows, weights, order)


def _round_trip_inputs() -> Inputs:
    return _tokens((4, 264), _BF16, 3, 6) | {"weights": normal((4, 3), 70)}


CASES = [
    _route("Qwen3 bf16", (2, 2, 128), _BF16, 8, out_dtype=_BF16),
    _route("softmax first fp16", (5, 60), _FP16, 4, normalize=False),
    _route("DeepSeek-V3", (4, 256), _FP32, 8, "bias", **DEEPSEEK_V3),
    _route(
        "DeepSeek-V2",
        (4, 160),
        _FP32,
        6,
        normalize=False,
        scale=16.0,
        groups=8,
        top_groups=3,
        group_score="max",
    ),
    _route("biased softmax 1000", (3, 1000), _FP32, 32, "bias"),
    _route("sigmoid 384", (3, 384), _BF16, 1, scoring="sigmoid", normalize=False),
    _route("replay bf16", (6, 8), _BF16, 4, "experts", out_dtype=_BF16),
    Case("route extremes softmax", partial(route, k=7), _extreme_logits, ("logits",)),
    Case(
        "route extremes sigmoid",
        partial(route, k=3, scoring="sigmoid", groups=4, top_groups=2),
        _extreme_logits,
        ("logits",),
    ),
    _dispatch("bf16", (2, 3, 2312), _BF16, 4, 6),
    _dispatch("fp16", (3, 16), _FP16, 2, 2),
    _dispatch("fp32 odd", (27, 13), _FP32, 10, 20),
    _combine("bf16", (3, 2312), _BF16, 10, _FP32),
    _combine("fp16 odd", (5, 301), _FP16, 2, _FP16),
    _combine("fp32", (3, 520), _FP32, 3, _FP32),
    Case(
        "round trip bf16",
        partial(_there_and_back, ops),
        _round_trip_inputs,
        ("x", "weights"),
        ("x", "experts", "weights"),
        Oracle(partial(_there_and_back, oracle), _bound(_BF16), _bound(_BF16, 4)),
    ),
]

SUITE = Suite(MOE, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"))
