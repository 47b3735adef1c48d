"""The calls of the head that `samebits check` proves. Their inputs are part of the hashes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.core.testing import integers, normal
from samebits.logprob import (
    linear_logprob,
    linear_token_stats,
    project,
    selected_logprob,
    token_stats,
)
from samebits.logprob.linear import oracle
from samebits.logprob.linear.benchmarks import BENCHMARKS
from samebits.logprob.linear.contract import LINEAR

FORWARD = Bound("absolute", 3e-5)
# Two roundings to the inputs' type: of the logits' gradient, and of the result.
GRADIENT = {torch.bfloat16: Bound("relative", 2**-7), torch.float16: Bound("relative", 2**-10)}


def head_inputs(
    rows: tuple[int, ...], depth: int, width: int, dtype: torch.dtype, seed: int
) -> Inputs:
    """The logits have a deviation of 3."""
    return {
        "hidden": normal((*rows, depth), seed, dtype=dtype),
        "weight": normal((width, depth), seed + 1, std=3 * depth**-0.5, dtype=dtype),
        "targets": integers(rows, seed + 2, high=width),
    }


def through_logits(
    run: Callable[..., Any],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    allowed: Tensor | None = None,
    **options: Any,
) -> Any:
    """What a sampler computes: `run` is `selected_logprob` or `token_stats`."""
    logits = project(hidden, weight, bias, logit_scale=logit_scale)
    return run(oracle.keep_allowed(logits, allowed), **options)


def _every_option() -> Inputs:
    inputs = head_inputs((3, 2), 72, 300, torch.bfloat16, 10)
    allowed = integers((3, 2, 40), 13, high=290)
    targets = allowed[..., :3].int()
    allowed[1, :, 25:] = -1
    targets[0, 0], targets[1, 1, 2] = -100, -100
    targets[2, 0, 2] = targets[2, 0, 1]
    return inputs | {
        "targets": targets,
        "allowed": allowed,
        "bias": normal((300,), 14),
        "logit_scale": 1.5,
        "temperature": torch.tensor([[1.0, 1.5], [2.0, 1.25], [1.1, 3.0]]),
        "mask": torch.tensor([[True, True], [False, True], [True, True]]),
        "softcap": 10.0,
        "vocab_size": 290,
    }


def _projection() -> Inputs:
    inputs = head_inputs((4,), 72, 300, torch.bfloat16, 20)
    del inputs["targets"]
    return inputs | {"bias": normal((300,), 23), "logit_scale": 0.5}


def _case(name: str, run: Callable[..., Any], inputs: Callable[[], Inputs]) -> Case:
    example = inputs()
    tensors = [key for key, value in example.items() if isinstance(value, Tensor)]
    twins: dict[Any, Any] = {linear_logprob: selected_logprob, linear_token_stats: token_stats}
    unfused = twins.get(run)
    return Case(
        name,
        run,
        inputs,
        differentiable=tuple(key for key in tensors if key in ("hidden", "weight", "bias")),
        batched=tuple(key for key in tensors if key not in ("weight", "bias")),
        oracle=Oracle(getattr(oracle, run.__name__), FORWARD, GRADIENT[example["hidden"].dtype]),
        same_as=None if unfused is None else partial(through_logits, unfused),
    )


CASES = [
    _case("logprob bf16", linear_logprob, partial(head_inputs, (3,), 136, 544, torch.bfloat16, 1)),
    _case(
        "stats fp16 odd", linear_token_stats, partial(head_inputs, (2,), 20, 77, torch.float16, 4)
    ),
    # Its samples fill part of a block, and the batch several.
    _case(
        "many rows bf16", linear_logprob, partial(head_inputs, (3, 90), 72, 288, torch.bfloat16, 7)
    ),
    _case("every option bf16", linear_token_stats, _every_option),
    _case("project bf16", project, _projection),
]

SUITE = Suite(
    LINEAR, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"), tensor_cores=True
)
