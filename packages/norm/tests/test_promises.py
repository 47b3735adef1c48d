"""Golden bits, and the hard cases that every operator shares."""

from samebits.core.testing.suite_tests import promise_tests
from samebits.norm.cases import SUITE

SAMPLES = ["layer bf16", "add fp32 residual", "gated qwen"]

TestPromises = promise_tests(
    SUITE,
    *SAMPLES,
    fast=["rms bf16", "rms master weight", *SAMPLES],
    with_out=["rms bf16", *SAMPLES],
    floats={"rms gemma heads": {"eps": 1e-6, "weight_offset": 1.0}},
)
