"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.core.testing import normal
from samebits.swiglu import oracle, packed_swiglu, silu, swiglu
from samebits.swiglu.benchmarks import BENCHMARKS, GPT_OSS
from samebits.swiglu.contract import SWIGLU

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
_FLOAT32_ERROR = 8 * 2.0**-24


def _ordinary(
    names: tuple[str, ...], shape: tuple[int, ...], dtype: torch.dtype, seed: int
) -> Inputs:
    return {name: normal(shape, seed + at, std=4.0, dtype=dtype) for at, name in enumerate(names)}


_single = partial(_ordinary, ("x",))
_pair = partial(_ordinary, ("gate", "up"))
_packed = partial(_ordinary, ("gate_up",))


def _sweep() -> Inputs:
    """Gates through every exponent of the sigmoid, and past both ends."""
    gate = (torch.arange(4096.0, dtype=torch.float64) * 0.041 - 128.0).float().view(4, -1)
    return {"gate": gate, "up": normal(gate.shape, 30)}


def _extremes(dtype: torch.dtype) -> Inputs:
    """Every pair of special values."""
    info = torch.finfo(dtype)
    sizes = [0.0, info.tiny * info.eps, info.tiny / 2, 1.0, 7.0, 32.0, 100.0, info.max, math.inf]
    values = torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=dtype)
    gate, up = torch.meshgrid(values, values, indexing="ij")
    return {"gate": gate.contiguous(), "up": up.contiguous()}


def _case(
    name: str, run: Callable[..., Tensor], inputs: Callable[[], Inputs], **options: Any
) -> Case:
    example = inputs()
    names = tuple(example)
    rounding, out_dtype = options.pop("rounding", None), options.pop("out_dtype", None)
    exact = None
    if all(tensor.isfinite().all() for tensor in example.values()):
        # Half a unit in the last place for each rounding to the inputs' type.
        half_unit = torch.finfo(example[names[0]].dtype).eps / 2
        before_last = 0 if rounding is None else 4 if "alpha" in options else 1
        error = before_last * half_unit + _FLOAT32_ERROR
        exact = Oracle(
            partial(getattr(oracle, run.__name__), **options),
            Bound("relative", error if out_dtype else error + half_unit),
            Bound("relative", error + half_unit),
        )
    options |= {"out_dtype": out_dtype} | ({"rounding": rounding} if rounding else {})
    return Case(name, partial(run, **options), inputs, names, names, exact)


CASES = [
    _case("silu bf16", silu, partial(_single, (2, 3, 512), _BF16, 1)),
    _case("silu fp16 unrounded", silu, partial(_single, (3, 1001), _FP16, 2), out_dtype=_FP32),
    _case("swiglu bf16", swiglu, partial(_pair, (2, 3, 768), _BF16, 3)),
    _case("swiglu bf16 eager", swiglu, partial(_pair, (3, 1024), _BF16, 5), rounding="eager"),
    _case("swiglu fp16 odd", swiglu, partial(_pair, (3, 1001), _FP16, 7)),
    _case("swiglu bf16 unrounded", swiglu, partial(_pair, (3, 520), _BF16, 9), out_dtype=_FP32),
    _case("swiglu fp32 sweep", swiglu, _sweep),
    _case("halves bf16", packed_swiglu, partial(_packed, (3, 2, 1536), _BF16, 11)),
    _case("halves fp16 limit", packed_swiglu, partial(_packed, (3, 1002), _FP16, 12), limit=5.0),
    _case(
        "halves bf16 eager late limit",
        packed_swiglu,
        partial(_packed, (3, 1024), _BF16, 13),
        rounding="eager",
        limit=7.0,
        limit_after_silu=True,
    ),
    _case(
        "gpt-oss fp32",
        packed_swiglu,
        partial(_packed, (3, 2, 720), _FP32, 14),
        interleaved=True,
        **GPT_OSS,
    ),
    _case(
        "gpt-oss bf16 eager",
        packed_swiglu,
        partial(_packed, (3, 1440), _BF16, 15),
        interleaved=True,
        rounding="eager",
        **GPT_OSS,
    ),
    _case("extremes fp32", swiglu, partial(_extremes, _FP32)),
    _case("extremes fp16 eager", swiglu, partial(_extremes, _FP16), rounding="eager"),
    _case("extremes bf16 gpt-oss", swiglu, partial(_extremes, _BF16), **GPT_OSS),
]

SUITE = Suite(SWIGLU, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"))
