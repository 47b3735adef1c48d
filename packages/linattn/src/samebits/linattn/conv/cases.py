"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.core.testing import normal
from samebits.linattn.conv import causal_conv1d, oracle
from samebits.linattn.conv.benchmarks import BENCHMARKS
from samebits.linattn.conv.contract import CONV

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32


def sample(
    shape: tuple[int, ...],
    width: int = 4,
    dtype: torch.dtype = _BF16,
    weight_dtype: torch.dtype | None = None,
    bias: bool = True,
) -> Inputs:
    channels, weight_dtype = shape[-1], weight_dtype or dtype
    inputs = {
        "x": normal(shape, 1, std=2.0, dtype=dtype),
        "weight": normal((channels, width), 2, dtype=weight_dtype),
    }
    return inputs | ({"bias": normal((channels,), 3, dtype=weight_dtype)} if bias else {})


def _case(
    name: str, shape: tuple[int, ...], *offsets: int, activation: Any = "silu", **form: Any
) -> Case:
    def inputs() -> Inputs:
        return sample(shape, **form) | ({"cu_seqlens": torch.tensor(offsets)} if offsets else {})

    bound = Bound("relative", torch.finfo(form.get("dtype", _BF16)).eps / 2 + 16 * 2.0**-24)
    return Case(
        name,
        partial(causal_conv1d, activation=activation),
        inputs,
        ("x", "weight", "bias") if form.get("bias", True) else ("x", "weight"),
        ("x",) if len(shape) == 3 and not offsets else (),
        Oracle(partial(oracle.causal_conv1d, activation=activation), bound, bound),
    )


def _in_pieces(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A prefill, a decode step and the rest, through a state."""
    state = x.new_zeros(len(x), *weight.shape)
    pieces = x.tensor_split([5, 6], 1)
    return torch.cat([causal_conv1d(piece, weight, bias, state=state) for piece in pieces], 1)


def _served(state: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    state = state.clone().mT
    return causal_conv1d(**inputs, state=state), state


def _mixed_batch() -> Inputs:
    """Decode, prefill, an empty sequence, a padded one, one that starts here, and padding."""
    return sample((16, 40), bias=False) | {
        "state": normal((6, 3, 40), 4, dtype=_BF16),
        "cu_seqlens": torch.tensor([0, 1, 8, 8, 12, 14], dtype=torch.int32),
        "slots": torch.tensor([4, 0, 2, -1, 5], dtype=torch.int32),
        "has_initial_state": torch.tensor([True, True, True, True, False]),
    }


def _extremes() -> Inputs:
    """Each channel has one special value among its tokens."""
    values = [-0.0, 1e-42, -200.0, 200.0, 3e38, math.inf, -math.inf, math.nan]
    inputs = sample((1, 10, len(values)), dtype=_FP32, bias=False)
    inputs["x"][0, 4] = torch.tensor(values)
    return inputs


CASES = [
    _case("bf16", (2, 7, 16)),
    _case("bf16 packed", (140, 24), 0, 2, 2, 3, 127, 137, bias=False),
    _case(
        "fp16 odd, float32 weight", (1, 9, 131), 0, 5, 9, width=3, dtype=_FP16, weight_dtype=_FP32
    ),
    _case("fp32 linear", (2, 6, 520), width=2, dtype=_FP32, activation=None),
    Case("bf16 in pieces", _in_pieces, partial(sample, (2, 8, 16)), same_as=causal_conv1d),
    Case("bf16 served", _served, _mixed_batch),
    Case("fp32 extremes", causal_conv1d, _extremes, ("x", "weight")),
]

SUITE = Suite(CONV, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"))
