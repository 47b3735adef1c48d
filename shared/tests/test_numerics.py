"""The reference against exact arithmetic, and its Triton and CUDA twins against the reference."""

import ctypes
import math
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from samebits.core.numerics import reference
from samebits.core.numerics import triton as twin
from samebits.core.testing import assert_same_bits, integers, normal
from samebits.core.triton import Kernel

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    1e-45,
    -126.0,
    -127.0,
    -149.0,
    -150.0,
    128.0,
    math.inf,
    -math.inf,
    math.nan,
]


def any_float32(count, seed):
    return (integers((count,), seed, high=2**32) - 2**31).int().view(torch.float32)


def samples(function):
    x = torch.cat(
        [any_float32(2048, 1), normal((2048 - len(SPECIAL),), 2, std=60.0), torch.tensor(SPECIAL)]
    )
    return x.nan_to_num().clamp(-127, 127) if function == "exp2_bounded" else x


@pytest.fixture(params=["as it is", "emulated"])
def either_fma(request, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setattr(reference, "_addcmul_is_fused", lambda: False)


def test_fma_rounds_once(either_fma):
    a, b = normal((3000,), 3), normal((3000,), 4)
    c = torch.cat([normal((1000,), 5), -(a * b)[1000:2000], normal((1000,), 6, std=1e-12)])
    # Products that are ties in float32, which only the addend breaks; one is subnormal.
    a = torch.cat([a, torch.tensor([1 + 2**-12, 1 + 2**-12, 2.0**-75 * (1 + 2**-23)])])
    b = torch.cat([b, torch.tensor([1 + 2**-12, 1 + 2**-12, 2.0**-75 * (1 - 2**-23)])])
    c = torch.cat([c, torch.tensor([2.0**-80, -(2.0**-80), 2.0**-127 + 2.0**-149])])
    result = reference.fma(a, b, c)
    neighbours = [result.nextafter(torch.tensor(limit)) for limit in (-math.inf, math.inf)]
    for row in torch.stack([a, b, c, result, *neighbours], 1).tolist():
        x, y, z, ours, below, above = map(Fraction, row)
        assert abs(x * y + z - ours) <= min(abs(x * y + z - below), abs(x * y + z - above))
    assert not torch.equal(result[-3:], (a.double() * b + c).float()[-3:])


def test_fma_has_the_emulated_bits_in_any_layout(device):
    a, b, c = (
        torch.cat([normal((67 * 60,), seed), any_float32(67 * 10, seed)]).view(70, 67).to(device)
        for seed in (1, 2, 3)
    )
    c[:30] = -(a * b)[:30]
    for x in (a, a.T.contiguous().T, a[:, :1], a[0]):
        for y in (b, b.bfloat16(), b[:, :1], b[3, 3], 0.7):
            for z in (c, c.repeat_interleave(2, 1)[:, ::2], c[:, :1], -0.3):
                assert_same_bits(reference.fma(x, y, z), reference._emulated_fma(x, y, z))
    assert not torch.equal(reference.fma(a, b, c)[:30], (a * b + c)[:30])


def test_fma_rounds_once_on_torchs_plainest_cpu_kernels():
    """On x86, their `addcmul` rounds twice."""
    program = """
import torch
from samebits.core.numerics.reference import fma
x = torch.full((99,), 1 + 2**-12)
assert (fma(x, x, -1 - 2**-11) == 2**-24).all()
"""
    plainest = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", program], env=plainest, check=True)


def test_fma_keeps_zeros_and_infinities(device, either_fma):
    a = torch.tensor([-0.0, 1.0, math.inf, math.inf, 3e38], device=device)
    c = torch.tensor([-0.0, -2.0, 1.0, -math.inf, -3e38], device=device)
    assert_same_bits(reference.fma(a, 2.0, c), torch.tensor([-0.0, 0.0, math.inf, math.nan, 3e38]))


def test_exp2_is_accurate_and_exact_at_integers():
    x = torch.linspace(-126, 127, 1_000_003)
    assert (reference.exp2(x) / x.double().exp2() - 1).abs().max() < 2e-7
    assert_same_bits(reference.exp2_bounded(x), reference.exp2(x))
    whole = torch.cat([torch.arange(-160.0, 140.0), torch.tensor([math.inf, -math.inf, math.nan])])
    assert_same_bits(reference.exp2(whole), whole.double().exp2().float())
    assert_same_bits(reference.exp2_bounded(torch.tensor(-127.0)), torch.tensor(0.0))


def test_log_is_accurate():
    x = torch.cat([samples("log"), torch.linspace(0.5, 2, 10_001)])
    torch.testing.assert_close(
        reference.log(x), x.double().log(), rtol=1e-13, atol=0, equal_nan=True
    )


def test_tree_sum_adds_upper_halves_to_lower_ones():
    assert reference.tree_sum(torch.tensor([1e8, 1.0, -1e8])).item() == 1
    assert reference.tree_sum(torch.tensor([1e8, -1e8, 1.0])).item() == 0


def test_pairwise_sum_adds_neighbours():
    assert reference.pairwise_sum(torch.tensor([1e8, 1.0, -1e8])).item() == 0
    assert reference.pairwise_sum(torch.tensor([1e8, -1e8, 1.0])).item() == 1


@pytest.mark.parametrize("width", [1, 2, 6, 40, 576, 1001, 1024])
def test_pairwise_sum_equals_that_of_the_padded_row(width, device):
    x = torch.cat([normal((3, width), 7), torch.full((1, width), -0.0)])
    padded = torch.nn.functional.pad(x, (0, (1 << (width - 1).bit_length()) - width))
    while padded.shape[1] > 1:
        padded = padded[:, 0::2] + padded[:, 1::2]
    assert_same_bits(reference.pairwise_sum(x.to(device)), padded[:, 0])


@pytest.mark.parametrize("function", ["exp2", "exp2_bounded", "log", "sqrt"])
def test_the_reference_does_not_depend_on_device_or_position(function, device):
    x, run = samples(function), getattr(reference, function)
    assert_same_bits(run(x.to(device)[3:]), run(x)[3:])
    assert_same_bits(reference.divide(x.to(device), 3.0), (x.double() / 3).float())


@Kernel
def apply(source, target, FUNCTION: tl.constexpr):
    at = tl.arange(0, 4096)
    x = tl.load(source + at)
    if FUNCTION == "exp2":
        y = twin.exp2(x)
    elif FUNCTION == "exp2_bounded":
        y = twin.exp2_bounded(x)
    elif FUNCTION == "log":
        y = twin.log(x)
    elif FUNCTION == "sqrt":
        y = twin.sqrt(x)
    elif FUNCTION == "pairwise_sum":
        y, at = twin.pairwise_sum(tl.trans(tl.reshape(x, (4, 1024)))), tl.arange(0, 4)[None, :]
    else:
        y, at = twin.tree_sum(tl.reshape(x, (4, 1024))), tl.arange(0, 4)
    tl.store(target + at, y)


@pytest.mark.parametrize(
    "function", ["exp2", "exp2_bounded", "log", "sqrt", "tree_sum", "pairwise_sum"]
)
def test_triton_has_the_references_bits(function, device):
    rows = torch.cat([normal((3, 1024), 7), torch.full((1, 1024), -0.0)])
    x = rows if function.endswith("_sum") else samples(function)
    expected = getattr(reference, function)(x)
    result = torch.empty_like(expected, device=device)
    apply((1,), source=x.to(device), target=result, FUNCTION=function)
    assert_same_bits(result, expected)


@Kernel
def halve(source, target):
    at = tl.arange(0, 4)
    tl.store(target + at, twin.divide(tl.load(source + at), 2.0))


def test_tritons_division_keeps_subnormals(device):
    x = torch.tensor([2.0**-126, -(2.0**-140), 3 * 2.0**-149, 1.0], device=device)
    result = torch.empty_like(x)
    halve((1,), source=x, target=result)
    assert result.tolist() == [2.0**-127, -(2.0**-141), 2.0**-148, 0.5]


@triton.jit
def gpu_habits(x, limit):
    chosen = (limit > 0) & (x == x)
    return tl.where(chosen, tl.fma(x, x, -1.0), tl.maximum(x, limit))


@Kernel
def exercise_shim(source, narrow, wide, limit: tl.float32, rounds: tl.int64):
    at = tl.arange(0, 4096)
    x = tl.load(source + at)
    for _ in range(rounds):
        tl.store(narrow + at, x)
        tl.store(wide + at, gpu_habits(x, limit))
    tl.store(wide + 4096 + at, x.to(tl.bfloat16).to(tl.float32))


def test_the_interpreter_rounds_as_a_gpu_does(device):
    x = samples("any")
    narrow, wide = (
        torch.empty(4096, dtype=torch.bfloat16, device=device),
        torch.empty(2, 4096, device=device),
    )
    exercise_shim((1,), source=x.to(device), narrow=narrow, wide=wide, limit=0.1, rounds=1)
    fused = torch.where(x.isnan(), 0.1, reference.fma(x, x, -1.0))
    assert_same_bits((narrow, *wide), (x.bfloat16(), fused, x.bfloat16().float()))


CUDA_TWINS = """
#include "samebits/numerics.cuh"
__global__ void twins(const float* x, const float* bounded, float* y, double* log) {
  const int at = blockIdx.x * 256 + threadIdx.x;
  y[at] = samebits::portable_exp2(x[at]);
  y[4096 + at] = samebits::exp2_bounded(bounded[at]);
  log[at] = samebits::portable_log(x[at]);
}
extern "C" int run(const float* x, const float* bounded, float* y, double* log) {
  twins<<<16, 256>>>(x, bounded, y, log);
  return cudaDeviceSynchronize();
}
"""


@pytest.mark.gpu
def test_cuda_has_the_references_bits(device, tmp_path, pytestconfig):
    source, library = tmp_path / "twins.cu", tmp_path / "twins.so"
    source.write_text(CUDA_TWINS)
    include = Path(pytestconfig.rootpath, "shared", "include")
    flags = ["-arch=native", "-fmad=false", "-shared", "-Xcompiler=-fPIC", f"-I{include}"]
    subprocess.run(["nvcc", *flags, source, "-o", library], check=True)
    x, bounded = samples("any"), samples("exp2_bounded")
    expected = (torch.stack([reference.exp2(x), reference.exp2_bounded(bounded)]), reference.log(x))
    tensors = [
        x.to(device),
        bounded.to(device),
        *(torch.empty_like(y, device=device) for y in expected),
    ]
    assert (
        ctypes.CDLL(library).run(*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors)) == 0
    )
    assert_same_bits(tuple(tensors[2:]), expected)
