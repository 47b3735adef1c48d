"""Golden bits, and the hard cases that every operator shares."""

from samebits.core.testing.suite_tests import promise_tests
from samebits.swiglu.cases import SUITE

TestPromises = promise_tests(
    SUITE,
    "swiglu bf16",
    "gpt-oss fp32",
    "silu fp16 unrounded",
    fast=["silu bf16", "swiglu bf16", "gpt-oss fp32"],
    with_out=["silu fp16 unrounded", "swiglu bf16", "halves bf16"],
    floats={"gpt-oss fp32": {"alpha": 1.702, "up_offset": 1.0, "limit": 7.0}},
)
