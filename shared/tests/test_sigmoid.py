"""The portable sigmoid against float64, and its Triton twin against the reference."""

import math

import torch
import triton.language as tl

from samebits.core.numerics import LOWEST_SIGMOID_ARGUMENT
from samebits.core.numerics.sigmoid import Sigmoid
from samebits.core.numerics.triton import times_sigmoid
from samebits.core.testing import assert_same_bits
from samebits.core.triton import Kernel


def test_silu_and_its_slope_are_accurate():
    z = torch.arange(-80.0, 80.0, 1 / 64)
    wide = z.double().requires_grad_()
    exact = torch.nn.functional.silu(wide)
    (slope,) = torch.autograd.grad(exact.sum(), wide)
    torch.testing.assert_close(Sigmoid(z).times(z).double(), exact, rtol=3e-7, atol=0)
    torch.testing.assert_close(Sigmoid(z).slope().double(), slope, rtol=0, atol=5e-7)


@Kernel
def silu_and_slope(source, target):
    at = tl.arange(0, 2048)
    z = tl.load(source + at)
    value, slope = times_sigmoid(z, z)
    tl.store(target + at, value)
    tl.store(target + 2048 + at, slope)


def test_triton_has_the_references_bits(device):
    special = torch.tensor([0.0, -0.0, 1e-45, 3e38, math.inf, math.nan])
    z = torch.cat([LOWEST_SIGMOID_ARGUMENT + 0.08 * torch.arange(2042.0), special])
    target = torch.empty(2, 2048, device=device)
    silu_and_slope((1,), source=z.to(device), target=target)
    assert_same_bits(target, torch.stack([Sigmoid(z).times(z), Sigmoid(z).slope()]))
