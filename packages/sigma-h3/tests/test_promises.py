"""Golden bits, and the hard cases that every operator shares."""

from dataclasses import replace

import pytest

from samebits.core.testing.promises import second_order_gradients_raise
from samebits.core.testing.suite_tests import promise_tests
from samebits.sigma_h3 import SdeStep
from samebits.sigma_h3.cases import SUITE

SAMPLES = (
    "stochastic bf16",
    "noising fp16",
    "flow_grpo sampling bf16",
    "dance_grpo replay fp16",
    "cps sampling toward noise",
)

TestPromises = promise_tests(
    SUITE,
    *SAMPLES,
    without=[second_order_gradients_raise],
    fast=[
        "blend bf16",
        "noising by a number",
        "flow_grpo sampling bf16",
        "dance_grpo replay fp16",
        "cps sampling bf16",
    ],
    floats={
        "noising by a number": {"timestep": 0.9},
        "flow_grpo sampling bf16": {"noise_level": 0.7},
        "cps sampling bf16": {"noise_level": 0.05},
    },
)


@pytest.mark.parametrize("name", SAMPLES)
def test_second_order_gradients_raise(name, backend, device):
    """The shared test needs a first output that isn't linear."""
    case = SUITE.case(name)

    def run(**inputs):
        result = case.run(**inputs)
        return result.logprob if isinstance(result, SdeStep) else result.square()

    second_order_gradients_raise(replace(case, run=run), device)
