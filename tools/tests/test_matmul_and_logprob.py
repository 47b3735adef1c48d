"""A sampler that calls `linear` and a trainer that calls the fused head get the same bits."""

import pytest
import torch

from samebits.core.testing import assert_same_bits, integers
from samebits.logprob import linear_logprob, project, selected_logprob
from samebits.matmul import linear
from samebits.matmul.cases import sample


@pytest.mark.parametrize(
    ("dtype", "k"), [(torch.bfloat16, 256), (torch.bfloat16, 77), (torch.float16, 136)]
)
def test_linear_has_the_bits_of_project(dtype, k, backend, device):
    for m, n in [(1, 4096), (40, 1001), (300, 4096)] if device.type == "cuda" else [(3, 24)]:
        x, weight, bias = (t.to(device) for t in sample((m,), (n, k), dtype, bias=True).values())
        logits = linear(x, weight, bias, out_dtype=torch.float32)
        assert_same_bits(logits, project(x, weight, bias))
        assert not torch.equal(logits, project(x.flip(1), weight.flip(1), bias))  # order shows
        assert_same_bits(linear(x, weight), project(x, weight).to(dtype))


@pytest.mark.parametrize("name", ["reference", "triton"])  # the head's CUDA kernels take 16 bits
def test_in_float32_too(name, device):
    x, weight = (t.to(device) for t in sample((3,), (24, 72), torch.float32).values())
    assert_same_bits(linear(x, weight, backend=name), project(x, weight, backend=name))


def test_a_decoded_token_has_the_fused_heads_logprob(backend, device):
    x, weight = (t.to(device) for t in sample((5,), (48, 64)).values())
    targets = integers((5,), 3, high=48).to(device)
    decoded = selected_logprob(linear(x[4:], weight, out_dtype=torch.float32), targets[4:])
    assert_same_bits(decoded, linear_logprob(x, weight, targets)[4:])
