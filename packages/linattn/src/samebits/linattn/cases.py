"""The calls that `samebits check` proves. Their inputs are part of the golden hashes."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Bound, Case, Inputs, Oracle, Suite
from samebits.linattn.benchmarks import BENCHMARKS
from samebits.linattn.contract import LINATTN
from samebits.linattn.oracle import recurrence
from samebits.linattn.samples import FUNCTIONS, TOKEN_INPUTS, cache_for, sample, tokens_of

# Of a tensor's largest value: a few roundings to the inputs' type.
BOUNDS = {torch.bfloat16: Bound("relative", 2**-6), torch.float16: Bound("relative", 2**-9)}
CUTS = (0, 1, 62, 63, 64, 65, 70)


def _trained(name: str, rule: str, inputs: Callable[[], Inputs]) -> Case:
    example = inputs()
    floats = [key for key, x in example.items() if isinstance(x, Tensor) and x.is_floating_point()]
    per_sample = tuple(key for key in floats if key in (*TOKEN_INPUTS, "initial_state"))
    bound = BOUNDS[example["q"].dtype]
    batched = () if "cu_seqlens" in example else per_sample
    exact = Oracle(recurrence, bound, bound)
    return Case(name, FUNCTIONS[rule], inputs, tuple(floats), batched, exact)


def _served(rule: str, *, initial_state: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    """Decode steps and short prefills, on both sides of a chunk boundary."""
    cache = cache_for(rule, 1, inputs)
    cache.load(0, initial_state)
    pieces = [tokens_of(inputs, (slice(None), slice(*span))) for span in pairwise(CUTS)]
    outputs = [FUNCTIONS[rule](**piece, cache=cache).output for piece in pieces]
    return torch.cat(outputs, 1), cache.read()


def _cached(rule: str, **options: Any) -> Case:
    inputs = partial(sample, rule, (1, CUTS[-1]), states=True, **options)
    return Case(f"{rule} cached", partial(_served, rule), inputs, same_as=FUNCTIONS[rule])


_FP16 = torch.float16
CASES = [
    _trained("gdn", "gdn", partial(sample, "gdn", (2, 67), states=True)),
    _trained(
        "gdn fused",
        "gdn",
        partial(sample, "gdn", (2, 5), heads=(1, 2), fused=True, states=True, seed=1),
    ),
    _trained(
        "kda fused fp16",
        "kda",
        partial(sample, "kda", (2, 9), dtype=_FP16, fused=True, states=True, seed=2),
    ),
    _trained(
        "kda packed",
        "kda",
        partial(sample, "kda", [3, 0, 130], dims=(128, 128), states=True, seed=3),
    ),
    _trained("gdn2", "gdn2", partial(sample, "gdn2", (2, 6), states=True, seed=4)),
    _trained(
        "gdn2 packed",
        "gdn2",
        partial(sample, "gdn2", [70, 1], heads=(1, 2), dims=(128, 128), fused=True, seed=5),
    ),
    _cached("gdn", dims=(128, 128), fused=True, seed=6),
    _cached("kda", seed=7),
    _cached("gdn2", seed=8),
]

SUITE = Suite(
    LINATTN, CASES, BENCHMARKS, golden=Path(__file__).with_name("golden.json"), tensor_cores=True
)
