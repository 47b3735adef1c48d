"""Golden bits, and the hard cases that every operator shares."""

from samebits.adaln.cases import SUITE
from samebits.core.testing.suite_tests import promise_tests

TestPromises = promise_tests(
    SUITE,
    "indexed bf16",
    "per token mixed",
    "fused bf16",
    "six tables a frame",
    fast=[
        "shared bf16",
        "per token mixed",
        "residual fp16",
        "fused bf16",
        "fused frames fp32",
        "own indexed rows bf16",
    ],
    floats={"fused bf16": {"eps": 0.01}},
)
