"""Golden bits, and the hard cases that every operator shares."""

from samebits.adaln.cases import SUITE
from samebits.core.testing.suite_tests import promise_tests

TestPromises = promise_tests(SUITE, "indexed bf16", "per token mixed", "fused bf16")
