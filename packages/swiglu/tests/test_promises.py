"""Golden bits, and the hard cases that every operator shares."""

from samebits.core.testing.suite_tests import promise_tests
from samebits.swiglu.cases import SUITE

TestPromises = promise_tests(SUITE, "swiglu bf16", "gpt-oss fp32", "silu fp16 unrounded")
