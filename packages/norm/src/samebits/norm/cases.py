"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.core.testing import normal
from samebits.norm import add_rms_norm, gated_rms_norm, layer_norm, oracle, rms_norm
from samebits.norm.benchmarks import BENCHMARKS
from samebits.norm.contract import NORM

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
_FLOAT32_ERROR = 1e-6
_VECTORS = ("weight", "bias")
_ROUNDINGS = ("rounding", "weight_dtype", "out_dtype")


def _ordinary(shape: tuple[int, ...], dtypes: dict[str, torch.dtype]) -> Inputs:
    return {
        name: normal(shape[-1:] if name in _VECTORS else shape, seed, std=2.0, dtype=dtype)
        for seed, (name, dtype) in enumerate(dtypes.items(), shape[-1])
    }


def _extremes() -> Inputs:
    """A row that is all of each special value, and an ordinary row that holds it once."""
    sizes = [0.0, 1e-45, 1e-22, 1e18, 3e38, math.inf]
    special = torch.tensor([*sizes, *(-size for size in sizes), math.nan])
    x = torch.cat([special[:, None].expand(-1, 40), normal((len(special), 40), 1)])
    x[len(special) :, 3] = special
    return {"x": x, "weight": normal((40,), 2)}


def _extreme_gates() -> Inputs:
    """Gates through every exponent of the sigmoid, and past both ends."""
    gate = (torch.arange(1024.0, dtype=torch.float64) * 0.164 - 128.0).float().view(-1, 32)
    gate[0, :5] = torch.tensor([-math.inf, math.inf, math.nan, -0.0, 3e38])
    return {"x": normal(gate.shape, 3), "gate": gate}


def _case(
    name: str,
    run: Callable[..., Any],
    shape: tuple[int, ...],
    dtypes: dict[str, torch.dtype],
    **options: Any,
) -> Case:
    # Half a unit in the last place for each rounding to the narrowest type.
    narrowest = max(torch.finfo(x).eps for x in (*dtypes.values(), options.get("out_dtype", _FP32)))
    roundings = 1 + 2 * ("rounding" in options) + ("weight_dtype" in options)
    bound = Bound("relative", _FLOAT32_ERROR + (roundings + ("residual" in dtypes)) * narrowest / 2)
    maths = {key: value for key, value in options.items() if key not in _ROUNDINGS}
    return Case(
        name,
        partial(run, **options),
        partial(_ordinary, shape, dtypes),
        differentiable=tuple(dtypes),
        batched=tuple(name for name in dtypes if name not in _VECTORS),
        oracle=Oracle(partial(getattr(oracle, run.__name__), **maths), bound, bound),
    )


def _all(dtype: torch.dtype, *names: str) -> dict[str, torch.dtype]:
    return dict.fromkeys(("x", *names), dtype)


CASES = [
    _case("rms bf16", rms_norm, (2, 3, 576), _all(_BF16, "weight")),
    _case("rms llama", rms_norm, (3, 4096), _all(_BF16, "weight"), rounding="eager", eps=1e-5),
    _case("rms gemma heads", rms_norm, (3, 14, 128), _all(_FP16, "weight"), weight_offset=1.0),
    _case(
        "rms master weight",
        rms_norm,
        (3, 1024),
        {"x": _BF16, "weight": _FP32},
        rounding="eager",
        weight_dtype=_BF16,
    ),
    _case("rms fp32 odd", rms_norm, (3, 1001), _all(_FP32, "weight", "bias")),
    _case("rms widest", rms_norm, (2, 16384), _all(_BF16, "weight")),
    _case("layer bf16", layer_norm, (2, 3, 768), _all(_BF16, "weight", "bias")),
    _case("layer fp16 bare", layer_norm, (3, 77), _all(_FP16), out_dtype=_FP32),
    _case("add bf16", add_rms_norm, (2, 3, 2880), _all(_BF16, "residual", "weight")),
    _case(
        "add fp32 residual",
        add_rms_norm,
        (3, 512),
        {"x": _BF16, "residual": _FP32, "weight": _BF16},
        rounding="eager",
    ),
    _case(
        "gated qwen", gated_rms_norm, (3, 4, 128), _all(_BF16, "gate", "weight"), rounding="eager"
    ),
    _case(
        "gated kimi",
        gated_rms_norm,
        (3, 2, 32),
        _all(_FP32, "gate", "weight"),
        activation="sigmoid",
    ),
    # More rows than folds. Cutting them into batches would take long and show nothing new.
    Case(
        "layer folds",
        layer_norm,
        partial(_ordinary, (131, 4104), {"x": _BF16, "weight": _FP32, "bias": _FP32}),
        ("x", "weight", "bias"),
    ),
    Case("extremes rms", partial(rms_norm, eps=0.0), _extremes, ("x",), ("x",)),
    Case("extremes layer", layer_norm, _extremes, ("x",), ("x",)),
    Case("extremes gated", gated_rms_norm, _extreme_gates, ("x", "gate"), ("x", "gate")),
]

SUITE = Suite(NORM, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"))
