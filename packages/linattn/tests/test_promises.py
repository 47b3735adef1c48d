"""The cases of `samebits check`, and the hard cases that every operator shares."""

import pytest

from samebits.core.testing import promises
from samebits.core.testing.suite_tests import promise_tests
from samebits.linattn.cases import SUITE

# These depend on the kernels. The rest test a path that the rules share.
FOR_EACH_RULE = (
    promises.views_match_their_copies,
    promises.zero_rows_give_empty_outputs_and_zero_gradients,
)

TestPromises = promise_tests(
    SUITE,
    "gdn fused",
    sanitize=False,
    fast=["gdn fused", "kda packed"],
    with_out=["gdn fused"],
    floats={"gdn fused": {"scale": 0.5, "lower_bound": -5.0}},
)


@pytest.mark.parametrize("name", ["kda fused fp16", "gdn2"])
@pytest.mark.parametrize("promise", FOR_EACH_RULE)
def test_promise_for_channel_gates(promise, name, backend, device):
    promise(SUITE.case(name), device)


@pytest.mark.parametrize(
    "promise", [promises.compiling_changes_nothing, promises.exporting_changes_nothing]
)
def test_each_backend_under_a_compiler(promise, backend, device):
    """Each has its own bits. The number of compilations doesn't depend on the backend."""
    promise(SUITE.case("gdn fused"), device)
