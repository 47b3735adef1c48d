"""The cases of `samebits check`, and the hard cases that every operator shares."""

import pytest

from samebits.core.check import check_suite
from samebits.core.testing import promises
from samebits.linattn.cases import SUITE

FUSED, *OTHERS = (SUITE.case(name) for name in ("gdn fused", "kda fused fp16", "gdn2"))
# These depend on the kernels. The rest test a path that the rules share.
FOR_EACH_RULE = (
    promises.views_match_their_copies,
    promises.zero_rows_give_empty_outputs_and_zero_gradients,
)


def named(value):
    return getattr(value, "name", None) or value.__name__


@pytest.mark.parametrize("case", SUITE.cases, ids=named)
def test_case_is_accurate_invariant_and_split_proof(case, backend, device):
    report = check_suite(SUITE, backend, device, [case])
    assert [finding for finding in report.findings if not finding.passed] == []
    assert report.ran == [backend]


@pytest.mark.parametrize("promise", promises.ON_ANY_DEVICE + promises.UNDER_COMPILERS, ids=named)
def test_promise(promise, backend, device):
    promise(FUSED, device)


@pytest.mark.parametrize("case", OTHERS, ids=named)
@pytest.mark.parametrize("promise", FOR_EACH_RULE, ids=named)
def test_promise_for_channel_gates(promise, case, backend, device):
    promise(case, device)


@pytest.mark.gpu
@pytest.mark.parametrize("promise", promises.ON_A_GPU, ids=named)
def test_promise_on_a_gpu(promise, backend, device):
    promise(FUSED, device)
