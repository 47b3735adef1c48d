"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits import sigma_h3
from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.core.testing import normal
from samebits.sigma_h3 import SigmaSchedule, oracle
from samebits.sigma_h3.benchmarks import BENCHMARKS
from samebits.sigma_h3.contract import SIGMA_H3

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32

# The first is one ulp above 1, as at shift 1.32. Below 1/2, 1 - (1 - sigma) isn't sigma.
SIGMAS = (1 + 2**-23, 0.96, 0.9, 0.75, 0.3, 0.11, 0.0)
_AWAY = {"velocity_toward": "noise"}

SCHEDULE = Bound("absolute", 3e-7)
# Relative to the largest value. diffusers rounds up to three times in a 16-bit type.
UPDATE = {
    _FP32: Bound("relative", 3e-7),
    _BF16: Bound("relative", 3 * 2**-8),
    _FP16: Bound("relative", 3 * 2**-11),
}
TRANSITION = Bound("relative", 1e-6)
TRANSITION_GRADIENT = {
    _FP32: TRANSITION,
    _BF16: Bound("relative", 2**-8 + 1e-6),
    _FP16: Bound("relative", 2**-11 + 1e-6),
}


def _on_sigmas(function: Callable[..., Any]) -> Callable[..., Any]:
    """A case's tensors are its own arguments, so that the checks can move and view them."""

    def run(sigmas: Tensor, **inputs: Any) -> Any:
        return function(SigmaSchedule(sigmas, 1 - sigmas[:-1], sigmas.shape[0] - 1), **inputs)

    return run


def _inputs(shape: tuple[int, ...], **arguments: Any) -> Inputs:
    """A dtype stands for normal values of it, and a list for a tensor."""

    def made(seed: int, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return normal(shape, seed, dtype=value)
        return torch.tensor(value) if isinstance(value, list) else value

    return {name: made(seed, value) for seed, (name, value) in enumerate(arguments.items())}


def _not_finite() -> Inputs:
    arguments = {"sigmas": list(SIGMAS), "index": 2, "kind": "flow_grpo", "noise_level": 0.7}
    inputs = _inputs((5, 40), sample=_FP32, velocity=_FP32, noise=_FP32, **arguments)
    inputs["sample"][0, 7], inputs["velocity"][1, 39] = math.nan, math.inf
    inputs["noise"][2, 0], inputs["sample"][3], inputs["velocity"][3] = 1e30, 1e-40, -0.0
    return inputs


def _schedule(num_points: int, shift: float, exact: bool = True) -> Case:
    return Case(
        f"schedule {num_points} shift {shift:g}",
        sigma_h3.sigma_schedule,
        lambda: {"num_points": num_points, "shift": shift, "device": torch.device("cpu")},
        oracle=Oracle(oracle.sigma_schedule, SCHEDULE) if exact else None,
    )


def _case(name: str, function: str, shape: tuple[int, ...], **arguments: Any) -> Case:
    run, exact = getattr(sigma_h3, function), getattr(oracle, function)
    batched = tuple(key for key, x in arguments.items() if isinstance(x, torch.dtype | list))
    differentiable = tuple(key for key, x in arguments.items() if isinstance(x, torch.dtype))
    dtype = max((arguments[key] for key in differentiable), key=lambda x: torch.finfo(x).eps)
    bounds: tuple[Bound, Bound | None] = UPDATE[dtype], UPDATE[dtype]
    if function != "scale_noise":
        run, exact, arguments["sigmas"] = _on_sigmas(run), _on_sigmas(exact), list(SIGMAS)
    if function == "sde_step":
        kind = arguments.pop("kind")
        run, exact = partial(run, kind=kind), partial(exact, kind=kind)
        differentiable, bounds = ("sample", "velocity"), (TRANSITION, TRANSITION_GRADIENT[dtype])
        if "noise" in arguments and dtype != _FP32:  # the oracle doesn't round what it draws
            bounds = UPDATE[dtype], None
    inputs = partial(_inputs, shape, **arguments)
    return Case(name, run, inputs, differentiable, batched, Oracle(exact, *bounds))


def _step(name: str, shape: tuple[int, ...], *dtypes: torch.dtype, **options: Any) -> Case:
    tensors = dict(zip(("sample", "velocity", "noise"), dtypes, strict=False))
    return _case(name, "step", shape, **tensors, **options)


def _sde(name: str, shape: tuple[int, ...], *dtypes: torch.dtype, **options: Any) -> Case:
    kind, mode, *_ = name.split()
    given = "noise" if mode == "sampling" else "next_sample"
    tensors = dict(zip(("sample", "velocity", given), dtypes, strict=True))
    return _case(name, "sde_step", shape, **tensors, kind=kind, **options)


CASES = [
    _schedule(25, 12.0),
    _schedule(50, 3.0),
    _schedule(5000, 1.18),
    _schedule(25, 1e8, exact=False),  # duplicates, counted on the host
    _schedule(9001, 3000.0, exact=False),  # duplicates across tiles
    _step("blend bf16", (3, 5, 16), _BF16, _BF16, index=[0, 4, 5]),
    _step("blend mixed", (2, 1101), _BF16, _FP32, index=4),
    _step("blend fp32", (2, 64), _FP32, _FP32, index=5),
    _step("velocity fp16", (3, 77), _FP16, _FP16, index=[1, 3, 5], form="velocity"),
    _step("stochastic bf16", (2, 3, 24), _BF16, _BF16, _FP32, index=[2, 5], form="stochastic"),
    _case("noising by a number", "scale_noise", (2, 99), sample=_FP32, noise=_BF16, timestep=0.999),
    _case("noising fp16", "scale_noise", (2, 3, 8), sample=_FP16, noise=_FP16, timestep=[0.3, 0.9]),
    _sde("flow_grpo sampling bf16", (3, 4, 16), *[_BF16] * 3, index=[0, 1, 5], noise_level=0.7),
    _sde("flow_grpo replay mixed", (2, 2500), _BF16, _FP32, _BF16, index=[3, 0], noise_level=0.7),
    _sde("dance_grpo sampling fp32", (2, 333), *[_FP32] * 3, index=4, noise_level=0.3),
    _sde("dance_grpo replay fp16", (2, 3, 40), *[_FP16] * 3, index=[5, 2], noise_level=1.1),
    _sde("cps sampling bf16", (3, 4, 16), *[_BF16] * 3, index=[0, 1, 4], noise_level=0.8),
    _sde("cps replay mixed", (2, 2500), _FP32, _BF16, _FP16, index=[3, 0], noise_level=1.0),
    _sde("cps sampling toward noise", (2, 333), *[_FP32] * 3, index=2, noise_level=0.2, **_AWAY),
    _step("velocity toward noise", (2, 64), _BF16, _BF16, index=1, form="velocity", **_AWAY),
    Case("not finite", _on_sigmas(sigma_h3.sde_step), _not_finite, ("sample", "velocity")),
]

SUITE = Suite(SIGMA_H3, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"))
