"""Golden bits, and the hard cases that every operator shares."""

import pytest

from samebits.core.testing import promises
from samebits.core.testing.suite_tests import promise_tests
from samebits.matmul.cases import SUITE

TestPromises = promise_tests(
    SUITE,
    "linear bf16",
    fast=["linear bf16", "linear bf16 unrounded", "grouped bf16", "grouped transposed bf16"],
    with_out=["linear bf16", "grouped transposed bf16"],
)

GROUPED = SUITE.case("grouped transposed bf16")
# Fewer rows need other offsets: test_grouped.py has that promise.
OF_GROUPS = [
    promise
    for promise in promises.ON_ANY_DEVICE
    if promise is not promises.zero_rows_give_empty_outputs_and_zero_gradients
]


@pytest.mark.parametrize("promise", OF_GROUPS)
def test_grouped(promise, backend, device):
    promise(GROUPED, device)


@pytest.mark.gpu
@pytest.mark.parametrize("promise", promises.ON_A_GPU)
def test_grouped_on_a_gpu(promise, kernels, device):
    """The reference reads the offsets on the host, so no graph can capture it."""
    promise(GROUPED, device)


@pytest.mark.parametrize("name", ["transposed fp16", "odd sizes fp16", "router fp32"])
def test_views_match_their_copies(name, backend, device):
    promises.views_match_their_copies(SUITE.case(name), device)
