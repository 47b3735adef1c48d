"""`logprob_and_entropy`, which is `token_stats` without its last two results."""

import dataclasses

import pytest
import torch

from samebits.core.testing import assert_same_bits
from samebits.logprob import logprob_and_entropy, token_stats
from samebits.logprob.cases import CASES, SUITE

STATS_CASES = [case for case in CASES if case.run is token_stats]
CASE = dataclasses.replace(SUITE.case("stats fp32 odd"), run=logprob_and_entropy)


def first_two_stats(**inputs):
    stats = token_stats(**inputs)
    return stats.logprob, stats.entropy


@pytest.mark.parametrize("case", STATS_CASES, ids=lambda case: case.name)
def test_results_and_gradients_are_those_of_token_stats(case, backend, device):
    actual, expected = (
        dataclasses.replace(case, run=run).evaluate(case.inputs_on(device))
        for run in (logprob_and_entropy, first_two_stats)
    )
    assert_same_bits(actual, expected)


def test_it_compiles(backend, device):
    compiled = torch.compile(logprob_and_entropy, fullgraph=True, backend="aot_eager")
    actual = dataclasses.replace(CASE, run=compiled).evaluate(CASE.inputs_on(device))
    assert_same_bits(actual, CASE.evaluate(CASE.inputs_on(device)))


def test_out_is_a_pair(backend, device):
    inputs = {name: x.detach() for name, x in CASE.inputs_on(device).items()}
    expected = logprob_and_entropy(**inputs)
    for _ in range(3):  # the third call takes the fast path
        out = tuple(torch.full_like(each, torch.nan) for each in expected)
        assert logprob_and_entropy(**inputs, out=out)[1] is out[1]
        assert_same_bits(out, expected)
    with pytest.raises(TypeError, match="out must be a tuple of 2, got Tensor"):
        logprob_and_entropy(**inputs, out=out[0])
    with pytest.raises(ValueError, match=r"out\[1\] must have the result's shape"):
        logprob_and_entropy(**inputs, out=(out[0], out[1][:1]))
