"""Golden bits, and the hard cases that every operator shares."""

from samebits.core.testing.suite_tests import promise_tests
from samebits.logprob.cases import SUITE

TestPromises = promise_tests(
    SUITE,
    "selected bf16",
    "every option fp32",
    "rows fp16 padded",
    fast=["selected bf16", "stats fp32 odd", "rows bf16"],
    with_out=["selected bf16", "rows bf16"],
    floats={"rows fp16 padded": {"temperature": 0.9, "softcap": 8.0}},
)
