"""Golden bits, and the hard cases that every operator shares."""

from samebits.core.testing.suite_tests import promise_tests
from samebits.moe.cases import SUITE

TestPromises = promise_tests(
    SUITE,
    "route DeepSeek-V3",
    "round trip bf16",
    fast=["route Qwen3 bf16", "route DeepSeek-V3", "dispatch bf16", "combine bf16"],
    with_out=["route Qwen3 bf16", "dispatch fp16", "combine fp32"],
    floats={"route DeepSeek-V3": {"scale": 2.5}},
)
