"""Golden bits, and the hard cases that every operator shares."""

import pytest

from samebits.adaln.cases import SUITE
from samebits.core.check import check_suite
from samebits.core.testing import promises

SAMPLES = [SUITE.case(name) for name in ("indexed bf16", "per token mixed", "fused bf16")]


def named(value):
    return getattr(value, "name", None) or value.__name__


@pytest.mark.sanitize
@pytest.mark.parametrize("case", SUITE.cases, ids=named)
def test_case_is_accurate_invariant_and_golden(case, backend, device):
    report = check_suite(SUITE, backend, device, [case])
    assert [finding for finding in report.findings if not finding.passed] == []
    assert report.ran == [backend]


@pytest.mark.parametrize("case", SAMPLES, ids=named)
@pytest.mark.parametrize("promise", promises.ON_ANY_DEVICE + promises.UNDER_COMPILERS, ids=named)
def test_promise(promise, case, backend, device):
    promise(case, device)


@pytest.mark.gpu
@pytest.mark.parametrize("case", SAMPLES, ids=named)
@pytest.mark.parametrize("promise", promises.ON_A_GPU, ids=named)
def test_promise_on_a_gpu(promise, case, backend, device):
    promise(case, device)
