import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from samebits.core.testing import (
    assert_batch_invariant,
    assert_same_bits,
    fingerprint,
    integers,
    normal,
)


@dataclass
class Output:
    scores: list


def test_a_failure_names_the_first_differing_element():
    a, b = torch.zeros(2, 3), torch.zeros(2, 3)
    b[1, 1], b[1, 2] = -0.0, 1.0
    with pytest.raises(AssertionError) as failure:
        assert_same_bits(Output([a, a]), Output([a, b]), label="decode")
    assert str(failure.value) == (
        "decode: scores.1: 2 of 6 elements differ; the first is [1, 1]: "
        "0.0 (0x00000000) against -0.0 (0x80000000)"
    )


def test_nans_agree_in_place_unless_payloads_are_asked_for():
    a, b = torch.tensor([0x7F81, 0x7FC0], dtype=torch.int16).view(torch.bfloat16)
    assert_same_bits(a, b)
    assert fingerprint(a) == fingerprint(b)
    with pytest.raises(AssertionError, match="0x7f81"):
        assert_same_bits(a, b, nan_payload=True)
    with pytest.raises(AssertionError, match="against inf"):
        assert_same_bits(a, torch.tensor(math.inf, dtype=torch.bfloat16))


@pytest.mark.parametrize("other", [torch.zeros(2, 1), torch.zeros(2).int(), [torch.zeros(2)]])
def test_shapes_dtypes_and_structure_must_match(other):
    with pytest.raises(AssertionError):
        assert_same_bits(torch.zeros(2), other)


def test_comparing_nothing_is_an_error():
    with pytest.raises(TypeError, match="no tensor"):
        assert_same_bits("one", "two")


def test_inputs_and_fingerprints_are_fixed():
    assert integers((4,), 0, high=1000).tolist() == [271, 617, 24, 533]
    assert fingerprint(normal((1000,), 0))[:16] == "5a096d5c1f88ccb8"
    assert normal((100_000,), 1, std=3.0).std().item() == pytest.approx(3, rel=0.01)


def test_an_invariant_function_passes_along_any_dimension():
    x = normal((3, 5), 0).requires_grad_()
    assert_batch_invariant(lambda x, power: {"y": x**power}, x, 2)
    assert_batch_invariant(lambda x: x[:1] * x, x, dim=1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - x.mean(0), "sample 0 alone.*output"),
        (lambda x: x + torch.rand_like(x), "the same batch again"),
        (lambda x: x + (len(x) > 5), "doubled"),
        (lambda x: x.detach() + (x - x.detach()) * len(x), "gradient of input 0"),
    ],
)
def test_a_batch_dependent_function_fails(function, message):
    with pytest.raises(AssertionError, match=message):
        assert_batch_invariant(function, normal((5, 3), 0).requires_grad_())


def test_a_batch_that_cannot_show_anything_is_an_error():
    with pytest.raises(ValueError, match="at least 2"):
        assert_batch_invariant(torch.neg, torch.zeros(1, 3))
    with pytest.raises(ValueError, match="has no batch"):
        assert_batch_invariant(torch.sum, torch.zeros(2, 3))


@pytest.mark.parametrize("wrap", [float, np.float32, lambda x: np.array([x]), lambda x: [x, 2]])
def test_arrays_and_numbers_count_beside_tensors(wrap):
    first, second = ((torch.ones(2), wrap(x)) for x in (0.0, -0.0))
    assert_same_bits(first, (torch.ones(2), wrap(0.0)))
    with pytest.raises(AssertionError, match="differ"):
        assert_same_bits(first, second)
    assert fingerprint(first[1]) != fingerprint(second[1])


def test_nothing_has_no_fingerprint():
    with pytest.raises(TypeError, match="value holds no tensor"):
        fingerprint(["text", None])
