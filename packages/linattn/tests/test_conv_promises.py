"""The convolution's golden bits, and the hard cases that every operator shares."""

from samebits.core.testing.suite_tests import promise_tests
from samebits.linattn.conv.cases import SUITE

TestPromises = promise_tests(SUITE, "bf16", fast=["bf16", "bf16 packed"], with_out=["bf16"])
