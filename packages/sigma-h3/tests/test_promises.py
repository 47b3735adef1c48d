"""Golden bits, and the hard cases that every operator shares."""

from dataclasses import replace

import pytest

from samebits.core.check import check_suite
from samebits.core.testing import promises
from samebits.sigma_h3 import SdeStep
from samebits.sigma_h3.cases import SUITE

NAMES = ("stochastic bf16", "noising fp16", "flow_grpo sampling bf16", "dance_grpo replay fp16")
SAMPLES = [SUITE.case(name) for name in NAMES]
# The shared test of second-order gradients needs a first output that isn't linear.
PROMISES = [x for x in promises.ON_ANY_DEVICE if x is not promises.second_order_gradients_raise]


def named(value):
    return getattr(value, "name", None) or value.__name__


@pytest.mark.sanitize
@pytest.mark.parametrize("case", SUITE.cases, ids=named)
def test_case_is_accurate_invariant_and_golden(case, backend, device):
    report = check_suite(SUITE, backend, device, [case])
    assert [finding for finding in report.findings if not finding.passed] == []
    assert report.ran == [backend]


@pytest.mark.parametrize("case", SAMPLES, ids=named)
@pytest.mark.parametrize("promise", PROMISES, ids=named)
def test_promise(promise, case, backend, device):
    promise(case, device)


@pytest.mark.parametrize("case", SAMPLES, ids=named)
def test_second_order_gradients_raise(case, backend, device):
    def run(**inputs):
        result = case.run(**inputs)
        return result.logprob if isinstance(result, SdeStep) else result.square()

    promises.second_order_gradients_raise(replace(case, run=run), device)


@pytest.mark.parametrize("case", SAMPLES, ids=named)
@pytest.mark.parametrize("promise", promises.UNDER_COMPILERS, ids=named)
def test_promise_under_a_compiler(promise, case, device):
    """A compiler sees one opaque operator, whichever backend is behind it."""
    promise(case, device)


@pytest.mark.gpu
@pytest.mark.parametrize("case", SAMPLES, ids=named)
@pytest.mark.parametrize("promise", promises.ON_A_GPU, ids=named)
def test_promise_on_a_gpu(promise, case, backend, device):
    promise(case, device)
