"""Golden bits, and the hard cases that every operator shares."""

import pytest

from samebits.attention.cases import SUITE
from samebits.core.testing import promises
from samebits.core.testing.suite_tests import promise_tests

TestPromises = promise_tests(
    SUITE,
    "causal bf16",
    without=[promises.a_cuda_graph_replays_the_bits],
    fast=[case.name for case in SUITE.cases],
    with_out=["causal bf16"],
    floats={"padded bf16 with options": {"scale": 0.2, "softcap": 5.0}},
)

PACKED, PADDED, PAGED = SUITE.cases[2:]


@pytest.mark.gpu
@pytest.mark.parametrize("case", SUITE.cases, ids=lambda case: case.name)
@pytest.mark.parametrize("promise", promises.ON_A_GPU)
def test_on_a_gpu(promise, case, kernels, device):
    """The reference reads the indices on the host, so no graph can capture it."""
    promise(case, device)


@pytest.mark.parametrize("case", [PADDED, PAGED], ids=lambda case: case.name)
def test_views_match_their_copies(case, backend, device):
    promises.views_match_their_copies(case, device)


@pytest.mark.parametrize("case", [PACKED, PADDED, PAGED], ids=lambda case: case.name)
@pytest.mark.parametrize(
    "promise",
    [
        promises.compiling_changes_nothing,
        promises.mixed_devices_and_float64_are_named,
        promises.default_device_and_dtype_change_nothing,
        promises.out_receives_the_result,
    ],
)
def test_other_layouts(promise, case, device):
    promise(case, device)
