"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.core.testing import integers, normal
from samebits.logprob import log_softmax, oracle, selected_logprob, token_stats
from samebits.logprob.benchmarks import BENCHMARKS
from samebits.logprob.contract import LOGPROB
from samebits.logprob.shards.cases import in_shards

ORDINARY = Bound("absolute", 4e-6)
CAPPED = Bound("absolute", 1e-5)  # the capped logits are themselves rounded to float32
ANY_FINITE = Bound("relative", 2e-7)
# Half a unit in the last place of the logits' type, and float32's own error.
GRADIENT = {
    torch.float32: Bound("relative", 4e-6),
    torch.bfloat16: Bound("relative", 2**-8 + 4e-6),
    torch.float16: Bound("relative", 2**-11 + 4e-6),
}


def _ordinary(shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> Inputs:
    return {
        "logits": normal(shape, seed, std=3.0, dtype=dtype),
        "targets": integers(shape[:-1], seed + 1, high=shape[-1]),
    }


def _every_option(dtype: torch.dtype) -> Inputs:
    targets = integers((3, 2, 4), 11, high=1000).int()
    targets[0, 0], targets[1, 1, 2] = -100, -100
    targets[2, 0, 3] = targets[2, 0, 1]
    return {
        "logits": normal((3, 2, 1024), 10, std=12.0, dtype=dtype),
        "targets": targets,
        "temperature": torch.tensor([[1.0, 1.5], [2.0, 1.25], [1.1, 3.0]]),
        "mask": torch.tensor([[True, True], [False, True], [True, True]]),
        "softcap": 30.0,
        "vocab_size": 1000,
    }


def _whole_rows(dtype: torch.dtype, width: int, **options: Any) -> Inputs:
    return {"logits": normal((3, width), 20, std=3.0, dtype=dtype), **options}


def _masked() -> Inputs:
    logits = normal((4, 2000), 30, std=4.0, dtype=torch.bfloat16)
    dropped = integers((4, 2000), 31, high=50) > 0
    dropped[:, 777] = False
    logits[0][dropped[0]] = -math.inf
    logits[1][dropped[1]] = torch.finfo(torch.bfloat16).min
    logits[2, :777], logits[2, 778:] = -math.inf, -math.inf
    logits[3] = -60.0 + 0.03 * torch.arange(2000.0, dtype=torch.float64)  # crosses several bins
    return {"logits": logits, "targets": torch.full((4,), 777), "temperature": 0.8}


def _huge() -> Inputs:
    """Rows on both sides of each threshold of the contract, with ties for the largest logit."""
    centres = torch.tensor([2.9072e6, -2.9072e6, 1e7, 2.977044e9, -1e12, 3e38], dtype=torch.float64)
    steps = integers((6, 200), 40, high=64).double()
    logits = (centres[:, None] * (1 + steps * 2.0**-23)).float()
    return {"logits": logits, "targets": steps.argmax(1)}


def _not_finite() -> Inputs:
    inputs = _ordinary((5, 96), torch.float32, 50)
    logits = inputs["logits"]
    logits[0, 40], logits[1, 95], logits[2], logits[3] = math.nan, math.inf, -math.inf, math.nan
    inputs["targets"][3] = -100
    return inputs


def _sharded() -> Case:
    """Two cuts fall in one group, and the last shard ends in padding."""
    options = {"temperature": 0.7, "vocab_size": 690}
    return Case(
        "shards bf16",
        partial(in_shards, cuts=(200, 207)),
        lambda: _ordinary((2, 700), torch.bfloat16, 60) | options,
        differentiable=("logits",),
        batched=("logits", "targets"),
        oracle=Oracle(oracle.token_stats, ORDINARY, GRADIENT[torch.bfloat16]),
        same_as=token_stats,
    )


def _case(
    name: str, run: Callable[..., Any], inputs: Callable[[], Inputs], bound: Bound | None
) -> Case:
    example = inputs()
    batched = tuple(key for key, value in example.items() if isinstance(value, torch.Tensor))
    gradient = GRADIENT[example["logits"].dtype]
    exact = bound and Oracle(getattr(oracle, run.__name__), bound, gradient)
    return Case(name, run, inputs, ("logits",), batched, exact)


_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
CASES = [
    _case("selected bf16", selected_logprob, partial(_ordinary, (2, 3, 1536), _BF16, 1), ORDINARY),
    _case("selected fp16 odd", selected_logprob, partial(_ordinary, (3, 1001), _FP16, 3), ORDINARY),
    _case("stats bf16 wide", token_stats, partial(_ordinary, (2, 20000), _BF16, 5), ORDINARY),
    _case("stats fp32 odd", token_stats, partial(_ordinary, (4, 777), _FP32, 7), ORDINARY),
    _case("every option fp32", token_stats, partial(_every_option, _FP32), CAPPED),
    _case("every option bf16", token_stats, partial(_every_option, _BF16), CAPPED),
    _case("rows bf16", log_softmax, partial(_whole_rows, _BF16, 2600, temperature=0.9), ORDINARY),
    _case(
        "rows fp16 padded",
        log_softmax,
        partial(_whole_rows, _FP16, 1203, softcap=8.0, vocab_size=1190),
        ORDINARY,
    ),
    _case("masked", token_stats, _masked, ORDINARY),
    _case("huge", token_stats, _huge, ANY_FINITE),
    _case("not finite", token_stats, _not_finite, None),
    _sharded(),
]

SUITE = Suite(LOGPROB, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"))
