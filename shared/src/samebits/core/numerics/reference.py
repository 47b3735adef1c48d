"""The portable arithmetic in PyTorch, for CPU and GPU tensors."""

import itertools
import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.core.numerics import (
    EXP2_COEFFICIENTS,
    LN2,
    LOG_TERMS,
    ROUNDER,
    ROUNDER_BITS,
    SQRT_HALF_BITS,
    f32,
)


def fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """`a * b + c` of float32 values, rounded once."""
    if a.is_cpu and _addcmul_is_fused():
        return torch.addcmul(_float32(c), _float32(a), _float32(b))
    return _emulated_fma(a, b, c)


@cache
def _addcmul_is_fused() -> bool:
    """Whether this CPU's `addcmul` is an FMA, which is forty times as fast as emulating one.

    That depends on how torch was compiled, and could differ between its loops. So this tries dense,
    strided and repeated operands, in vector loops and their remainders.
    """
    # The product's lowest bit is all that is left of it, and only an FMA sees that bit.
    near_one, sum_of_rest = (_float32(x).repeat(256) for x in (1 + 2**-12, -1 - 2**-11))
    operands = (sum_of_rest, near_one, near_one)
    for length, *steps in itertools.product((3, 127), *[(0, 1, 2)] * 3):
        views = (x.as_strided((length,), (step,)) for x, step in zip(operands, steps, strict=True))
        if not (torch.addcmul(*views) == 2**-24).all():
            return False
    return True


def _emulated_fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    product = a.double() * _widened(b)  # exact
    addend = _widened(c)
    total = product + addend
    # Rounding the float64 sum to odd keeps the second rounding from moving a near-tie.
    share = total - product
    lost = (product - (total - share)).add_(addend - share).mul_(total)  # only its sign is used
    odd = (total.view(torch.int64) - (lost < 0).long()) | (lost.abs_() > 0)
    return odd.view(torch.float64).float()


def divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """A true division. With a Python number on either side, torch may use a reciprocal."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    top, bottom = (x if isinstance(x, Tensor) else like.new_full((), x) for x in (a, b))
    return top / bottom


def sqrt(x: Tensor) -> Tensor:
    """The correctly rounded float32 root, which torch's CPU kernel doesn't give."""
    return x.double().sqrt().float()


def tree_sum(x: Tensor) -> Tensor:
    """Pads the last dimension with +0 to a power of two, then adds upper halves to lower ones."""
    x = _padded_to_power_of_two(x)
    while (half := x.shape[-1] // 2) > 0:
        x = x[..., :half] + x[..., half:]
    return x[..., 0]


def pairwise_sum(x: Tensor) -> Tensor:
    """Pads the last dimension with +0 to a power of two, then adds neighbours."""
    x = x if x.shape[-1] else _padded_to_power_of_two(x)
    # On a CPU, NumPy's strided sums are several times as fast.
    arrays: Any = np if x.is_cpu else torch
    values: Any = x.detach().numpy() if x.is_cpu else x
    with np.errstate(all="ignore"):
        while values.shape[-1] > 1:
            if values.shape[-1] % 2:  # the rest of the padding would only add zeros to zeros
                values = arrays.concatenate([values, arrays.zeros_like(values[..., :1])], -1)
            values = values[..., 0::2] + values[..., 1::2]
    return torch.from_numpy(values[..., 0]) if x.is_cpu else values[..., 0]


def exp2_fraction(f: Tensor) -> Tensor:
    """2^f for |f| <= 1/2."""
    c1, c2, c3, c4, c5 = EXP2_COEFFICIENTS
    p = fma(f, c5, c4)
    for coefficient in (c3, c2, c1, 1.0):
        p = fma(p, f, coefficient)
    return p


def exp2_bounded(x: Tensor) -> Tensor:
    """2^x for -127 <= x <= 127. Below -126 it falls to exactly 0, without accuracy."""
    shifted = x + ROUNDER
    p = exp2_fraction(x - (shifted - ROUNDER))
    return p.view(torch.int32).add_(shifted.view(torch.int32), alpha=2**23).view(torch.float32)


def exp2(x: Tensor) -> Tensor:
    """2^x for any float32, with subnormal results, overflow and NaN."""
    x = x.clamp(-152.0, 129.0)
    shifted = x + ROUNDER
    n = shifted.view(torch.int32) - ROUNDER_BITS
    half = n >> 1
    return exp2_fraction(x - (shifted - ROUNDER)) * power_of_two(half) * power_of_two(n - half)


def power_of_two(n: Tensor) -> Tensor:
    """2^n as float32, for int32 -126 <= n <= 127."""
    return ((n + 127) << 23).view(torch.float32)


def log(x: Tensor) -> Tensor:
    """The natural logarithm in float64, of any float32 or any float64 that isn't subnormal."""
    x = x.double()
    bits = x.view(torch.int64)
    exponent = (bits - SQRT_HALF_BITS) >> 52
    m = (bits - (exponent << 52)).view(torch.float64)
    s = (m - 1.0) / (m + 1.0)
    square = s * s
    series = torch.zeros_like(s)
    for term in reversed(range(LOG_TERMS)):
        series = series * square + 2.0 / (2 * term + 1)
    result = exponent.double() * LN2 + s * series
    special = torch.where(x == 0, -math.inf, torch.where(x > 0, x, math.nan))
    return torch.where((x > 0) & (x < math.inf), result, special)


def _padded_to_power_of_two(x: Tensor) -> Tensor:
    width = x.shape[-1]
    padding = (1 << max(width - 1, 0).bit_length()) - width
    return torch.nn.functional.pad(x, (0, padding)) if padding else x


def _float32(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value.float()
    return torch.scalar_tensor(value, dtype=torch.float32, device="cpu")


def _widened(value: Tensor | float) -> Tensor | float:
    return value.double() if isinstance(value, Tensor) else f32(value)
