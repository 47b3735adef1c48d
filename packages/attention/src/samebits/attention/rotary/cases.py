"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from samebits.attention import rope, write_kv
from samebits.attention.rotary import oracle
from samebits.attention.rotary.benchmarks import BENCHMARKS
from samebits.attention.rotary.contract import ROPE
from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.core.testing import normal

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32


def sample(
    shape: Sequence[int],
    table_shape: Sequence[int],
    dtype: torch.dtype = _BF16,
    table_dtype: torch.dtype = _FP32,
    seed: int = 0,
) -> Inputs:
    """The tables are random, since a machine's cosines may have bits of their own."""
    cos, sin = normal((2, *table_shape), seed + 1, std=0.5, dtype=table_dtype)
    return {"x": normal(shape, seed, dtype=dtype), "cos": cos.clone(), "sin": sin.clone()}


def _rope_case(name: str, inputs: partial[Inputs], interleaved: bool = False) -> Case:
    x, cos, _ = inputs().values()
    bound = Bound("relative", torch.finfo(x.dtype).eps / 2 + 2.0**-23)
    return Case(
        name,
        partial(rope, interleaved=interleaved),
        inputs,
        differentiable=("x",),
        batched=("x", "cos", "sin") if cos.shape[:-1] == x.shape[:-2] else ("x",),
        oracle=Oracle(partial(oracle.rope, interleaved=interleaved), bound, bound),
    )


def _write_inputs() -> Inputs:
    k, v = normal((2, 5, 2, 24), 20, dtype=_BF16)
    pool = normal((3, 2, 16, 2, 24), 21, dtype=_BF16)
    return {"k": k, "v": v, "slots": torch.tensor([47, -1, 0, 17, 16]), "pool": pool}


def _written(k: Tensor, v: Tensor, slots: Tensor, pool: Tensor) -> Tensor:
    write_kv(k, v, pool[:, 0], pool[:, 1], slots)
    return pool


def _assigned(k: Tensor, v: Tensor, slots: Tensor, pool: Tensor) -> Tensor:
    for slot, key, value in zip(slots.tolist(), k, v, strict=True):
        if slot != -1:
            pool[slot // 16, :, slot % 16] = torch.stack([key, value])
    return pool


CASES = [
    _rope_case("half bf16", partial(sample, (3, 5, 6, 64), (3, 5, 32), seed=1)),
    _rope_case("partial fp16", partial(sample, (2, 5, 3, 48), (5, 8), _FP16, _FP16, 3)),
    _rope_case("interleaved bf16", partial(sample, (7, 4, 64), (7, 16), _BF16, _BF16, 5), True),
    _rope_case("odd sizes fp32", partial(sample, (4, 2, 11), (4, 3), _FP32, _FP32, 7), True),
    Case("write_kv bf16", _written, _write_inputs, oracle=Oracle(_assigned, Bound("absolute", 0))),
]

SUITE = Suite(ROPE, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"))
