"""`tl.dot` is accurate and independent of its tile, in the interpreter as on a GPU."""

import pytest
import torch
import triton.language as tl

from samebits.core.testing import assert_same_bits, normal
from samebits.core.triton import Kernel

DTYPES = [torch.bfloat16, torch.float16]


@Kernel
def _multiply(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr):
    row, column = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, K, STEP):
        k = start + tl.arange(0, STEP)
        left, right = tl.load(a + row * K + k[None, :]), tl.load(b + k[:, None] * N + column)
        total = tl.dot(left, right, total)
    tl.store(out + row * N + column, total)


def multiply(a, b, step=64):
    out = a.new_empty((len(a), b.shape[1]), dtype=torch.float32)
    sizes = {"M": len(a), "N": b.shape[1], "K": len(b), "STEP": step}
    _multiply((1,), a=a.contiguous(), b=b.contiguous(), out=out, **sizes)
    return out


def operands(dtype, device):
    return normal((64, 128), 1).to(device, dtype), normal((128, 64), 2).to(device, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dot_is_as_accurate_as_float32(dtype, device):
    a, b = operands(dtype, device)
    assert (multiply(a, b) - a.double() @ b.double()).abs().max() < 5e-5


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_element_does_not_depend_on_its_tile(dtype, device):
    a, b = operands(dtype, device)
    whole = multiply(a, b)
    assert_same_bits(multiply(a[23:39], b[:, 5:21]), whole[23:39, 5:21])
    assert_same_bits(multiply(a, b, step=16), whole)
    assert_same_bits(multiply(b.T, a.T).T, whole)


def test_the_interpreter_adds_with_k_ascending():
    a, b = torch.zeros(16, 64, dtype=torch.bfloat16), torch.ones(64, 16, dtype=torch.bfloat16)
    a[0, :3] = torch.tensor([2.0**30, -(2.0**30), 1.0])
    a[1, :3] = torch.tensor([1.0, 2.0**30, -(2.0**30)])
    assert multiply(a, b)[:2, 0].tolist() == [1.0, 0.0]
