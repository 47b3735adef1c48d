"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.core.testing import integers, normal
from samebits.logprob import sample
from samebits.logprob.sampling import oracle
from samebits.logprob.sampling.benchmarks import BENCHMARKS
from samebits.logprob.sampling.contract import SAMPLE

# So the tokens must be float64's own.
EXACT = Oracle(oracle.sample, Bound("absolute", 4e-6))


def _ordinary(shape: tuple[int, ...], dtype: torch.dtype, seed: int, **options: Any) -> Inputs:
    return {
        "logits": normal(shape, seed, std=3.0, dtype=dtype),
        "seeds": integers(shape[:-1], seed + 1, high=2**63) - 2**62,
        "positions": integers(shape[:-1], seed + 2, high=2**40),
        **options,
    }


def _by_row() -> Inputs:
    """Greedy, no filter, each filter alone, and all three."""
    return _ordinary((6, 1536), torch.bfloat16, 20) | {
        "temperature": torch.tensor([0.0, 1.0, 0.7, 1.5, 1.0, 2.0]),
        "top_k": torch.tensor([3, -1, 100, 0, 0, 20]),
        "top_p": torch.tensor([0.5, 1.0, 1.0, 0.9, 1.0, 0.8]),
        "min_p": torch.tensor([0.0, 0.0, 0.0, 0.0, 0.01, 0.2]),
    }


def _masked() -> Inputs:
    """Rows with fewer tokens than `top_k`, and one whose cutoff falls among ties."""
    inputs = _ordinary((3, 800), torch.float32, 30, top_k=40, top_p=0.99, temperature=2.0)
    logits, dropped = inputs["logits"], integers((800,), 33, high=50) > 0
    logits[0, dropped], logits[1, dropped] = -math.inf, torch.finfo(torch.float32).min
    logits[2] = logits[2].round()
    return inputs


def _extreme() -> Inputs:
    """Rows on both sides of each threshold of logprob's contract, then two with no distribution."""
    inputs = _ordinary((6, 200), torch.float32, 40, top_p=0.7)
    centres = torch.tensor([2.9072e6, -1e7, 2.977044e9, 3e38, 1, -math.inf], dtype=torch.float64)
    steps = integers((6, 200), 43, high=64).double()
    inputs["logits"] = (centres[:, None] * (1 + steps * 2.0**-23)).float()
    inputs["logits"][4, 77] = math.nan
    return inputs


def _case(name: str, inputs: Callable[[], Inputs], exact: Oracle | None = EXACT) -> Case:
    batched = tuple(key for key, value in inputs().items() if isinstance(value, torch.Tensor))
    return Case(name, sample, inputs, batched=batched, oracle=exact)


_BF16, _FP16 = torch.bfloat16, torch.float16
CASES = [
    _case("plain bf16", partial(_ordinary, (2, 2, 1536), _BF16, 1, temperature=0.7)),
    _case("top-k top-p bf16 wide", partial(_ordinary, (2, 20000), _BF16, 5, top_k=50, top_p=0.9)),
    _case("min-p fp16 odd", partial(_ordinary, (3, 1001), _FP16, 10, min_p=0.05, top_p=0.95)),
    _case("by row", _by_row),
    _case("masked", _masked),
    _case("extreme", _extreme, None),
]

SUITE = Suite(SAMPLE, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"))
