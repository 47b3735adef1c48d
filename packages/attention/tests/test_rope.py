"""`rope` has the bits of its formula in float32, on every backend and in every layout."""

import importlib
import math
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samebits.attention import rope
from samebits.attention.rotary.cases import SUITE, sample
from samebits.core.availability import why_unavailable
from samebits.core.testing import assert_same_bits, normal, promises
from samebits.core.testing.suite_tests import promise_tests

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

TestPromises = promise_tests(
    SUITE,
    "half bf16",
    without=[promises.second_order_gradients_raise],
    fast=["half bf16", "partial fp16", "write_kv bf16"],
    with_out=["half bf16"],
)


def formula(x, cos, sin, interleaved):
    """As transformers writes it, with repeated angles and a swap of each pair."""
    turned, rest = x.float().tensor_split([2 * cos.shape[-1]], -1)
    if interleaved:
        cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
        swapped = torch.stack([-turned[..., 1::2], turned[..., ::2]], -1).flatten(-2)
    else:
        cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
        swapped = torch.cat([-turned.chunk(2, -1)[1], turned.chunk(2, -1)[0]], -1)
    turned = turned * cos.float().unsqueeze(-2) + swapped * sin.float().unsqueeze(-2)
    return torch.cat([turned, rest], -1).to(x.dtype)


def assert_matches_the_formula(x, cos, sin, interleaved):
    x, upstream = x.detach().requires_grad_(), normal(x.shape, 9).to(x)
    result = rope(x, cos, sin, interleaved=interleaved)
    expected = [formula(x, cos, sin, interleaved), formula(upstream, cos, -sin, interleaved)]
    assert_same_bits([result, *torch.autograd.grad(result, x, upstream)], expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("heads", "size", "pairs", "dtype", "table_dtype"),
    [
        (9, 128, 64, BF16, FP32),
        (2, 256, 32, BF16, BF16),
        (5, 72, 12, FP16, FP32),
        (4, 96, 24, FP32, FP16),
        (1, 20, 6, FP32, FP32),
        (3, 7, 3, BF16, FP16),
    ],
)
def test_any_size(heads, size, pairs, dtype, table_dtype, interleaved, backend, device):
    inputs = sample((37, heads, size), (37, pairs), dtype, table_dtype)
    assert_matches_the_formula(*(x.to(device) for x in inputs.values()), interleaved)


VIEWS = {
    "heads first": lambda x: x.transpose(-3, -2).contiguous().transpose(-3, -2),
    "part of a joined projection": lambda x: torch.cat([x, x], -2)[..., : x.shape[-2], :],
    "beside a gate": lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
    "one head for all": lambda x: x[..., :1, :].expand_as(x),
    "reversed dimensions": lambda x: x.permute(4, 3, 2, 1, 0).contiguous().permute(4, 3, 2, 1, 0),
}


@pytest.mark.sanitize
@given(
    tokens=st.tuples(*[st.integers(1, 3)] * 3),
    repeated=st.tuples(*[st.booleans()] * 3),
    missing=st.integers(0, 3),
    view=st.sampled_from(list(VIEWS)),
)
def test_views_and_broadcast_tables(tokens, repeated, missing, view, backend, device):
    table = [1 if once else size for size, once in zip(tokens, repeated, strict=True)][missing:]
    x, cos, sin = (x.to(device) for x in sample((*tokens, 3, 64), (*table, 64)).values())
    assert_matches_the_formula(VIEWS[view](x), cos[..., :32], sin[..., 32:], interleaved=False)


def test_special_values_stay_in_their_pair(backend, device):
    x, cos, sin = (x.to(device) for x in sample((3, 5, 6, 64), (3, 5, 32)).values())
    x[0, 0, 0, :6] = torch.tensor([math.nan, math.inf, -0.0, 1e-39, 3e38, -3e38])
    x[1], cos[2], sin[2, :2] = -0.0, 1e-39, 0.0
    assert_matches_the_formula(x, cos, sin, interleaved=False)
    assert rope(x, cos, sin).isnan().sum() == 2


def test_products_are_not_rounded_to_16_bits(backend, device):
    x = torch.tensor([[1.0078125, 1.015625]], dtype=BF16, device=device)
    assert rope(x, x[0, :1], torch.ones_like(x[0, :1]))[0, 0] == 2**-14


def test_second_order_gradients_raise():
    """Of a square: the gradient of a plain sum is a constant."""
    x, cos, sin = sample((3, 2, 8), (3, 4)).values()
    loss = rope(x.requires_grad_(), cos, sin).square().sum()
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="rope has no second-order"):
        grad.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize(("refusing", "served"), [("", True), (".rotary", False)])
def test_cuda_serves_a_gpu_that_attention_does_not(refusing, served, monkeypatch):
    for package in ("", ".rotary"):
        extension = importlib.import_module(f"samebits.attention{package}._C")
        monkeypatch.setattr(extension, "probe", lambda _, no=package == refusing: "no image" * no)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    why = why_unavailable("samebits.attention.rotary", "cuda", torch.device("cuda:0"))
    assert (why is None) == served


def test_no_heads(backend, device):
    x, cos, sin = (x.to(device) for x in sample((3, 0, 8), (3, 4)).values())
    assert rope(x, cos, sin).shape == x.shape


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(kernels, device):
    x, cos, sin = (x.to(device) for x in sample((1, 64, 32, 128), (64, 64)).values())
    result = rope(x.expand(2**13 + 1, -1, -1, -1), cos, sin)
    assert_same_bits(result[-1:], formula(x, cos, sin, interleaved=False))
    far = result[:: 2**13]
    assert_same_bits(rope(far, cos, sin), formula(far, cos, sin, interleaved=False))
    del result, far
    torch.cuda.empty_cache()
