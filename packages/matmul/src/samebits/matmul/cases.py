"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.core.testing import normal
from samebits.matmul import grouped_linear, linear, oracle
from samebits.matmul.benchmarks import BENCHMARKS
from samebits.matmul.contract import MATMUL

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
_SUM_ERROR = 2.0**-19  # of a few hundred terms in float32


def sample(
    rows: Sequence[int],
    weight_shape: Sequence[int],
    dtype: torch.dtype = _BF16,
    seed: int = 0,
    *,
    bias: bool = False,
    transposed: bool = False,
    offsets: Sequence[int] | None = None,
) -> Inputs:
    """The result has a deviation near 1. A `transposed` weight is stored as `[K, N]`."""
    k = weight_shape[-1]
    weight = normal(weight_shape, seed + 1, std=max(k, 1) ** -0.5, dtype=dtype)
    inputs = {
        "x": normal((*rows, k), seed, dtype=dtype),
        "weight": weight.mT.contiguous().mT if transposed else weight,
    }
    if offsets is not None:
        inputs["offsets"] = torch.tensor(offsets, dtype=torch.int32)
    if bias:
        inputs["bias"] = normal(weight_shape[:-1], seed + 2, dtype=dtype)
    return inputs


def _in_column_shards(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As tensor parallelism computes it, in float32."""
    shards = (slice(0, 8), slice(8, None))
    biases = [None if bias is None else bias[shard] for shard in shards]
    results = map(partial(linear, x, out_dtype=_FP32), [weight[at] for at in shards], biases)
    return torch.cat(list(results), -1)


def _case(name: str, inputs: Callable[[], Inputs], out_dtype: torch.dtype | None = None) -> Case:
    example = inputs()
    grouped, dtype = "offsets" in example, example["x"].dtype
    rounding = torch.finfo(dtype).eps / 2
    # A float32 upstream gradient is rounded to the inputs' dtype too.
    forward, backward = (0, 2 * rounding) if out_dtype else (rounding, rounding)
    return Case(
        name,
        partial(grouped_linear if grouped else linear, out_dtype=out_dtype),
        inputs,
        differentiable=tuple(key for key in example if key != "offsets"),
        batched=() if grouped else ("x",),
        oracle=Oracle(
            oracle.grouped_linear if grouped else oracle.linear,
            Bound("relative", forward + _SUM_ERROR),
            Bound("relative", backward + _SUM_ERROR),
        ),
        same_as=_in_column_shards if out_dtype and not grouped else None,
    )


# A float32 result shows every bit of the sum, which rounding to 16 bits would mostly hide.
CASES = [
    _case("linear bf16", partial(sample, (2, 3), (32, 64), _BF16, 1, bias=True)),
    _case("linear bf16 unrounded", partial(sample, (4,), (24, 264), _BF16, 4), _FP32),
    # Its samples fill part of a tile, and the batch several.
    _case("many rows bf16", partial(sample, (3, 24), (16, 72), _BF16, 7, bias=True), _FP32),
    _case("transposed fp16", partial(sample, (3,), (40, 72), _FP16, 10, transposed=True), _FP32),
    _case("odd sizes fp16", partial(sample, (3,), (21, 77), _FP16, 13, bias=True)),
    _case("router fp32", partial(sample, (5,), (8, 72), _FP32, 16, bias=True)),
    # An empty group, one of several tiles, one of one row, and rows past the last offset.
    _case(
        "grouped bf16",
        partial(sample, (80,), (3, 16, 72), _BF16, 19, offsets=(0, 0, 75, 76)),
        _FP32,
    ),
    _case(
        "grouped transposed bf16",
        partial(
            sample, (24,), (3, 16, 24), _BF16, 22, bias=True, transposed=True, offsets=(0, 5, 5, 20)
        ),
    ),
]

SUITE = Suite(
    MATMUL, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"), tensor_cores=True
)
