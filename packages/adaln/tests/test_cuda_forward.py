"""CUDA's forward has one kernel for few tokens and another for many. Both match the reference."""

import pytest
import torch

from samebits.adaln import adaln, gated_residual, gated_residual_modulate, modulate
from samebits.core.testing import assert_same_bits, integers, normal

pytestmark = pytest.mark.gpu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
WIDTH = 1032  # 128 threads a token in the first kernel, which takes up to 512 16-bit tokens


@pytest.mark.parametrize("tokens", [512, 513])
@pytest.mark.parametrize("rounding", ["once", "eager"])
@pytest.mark.parametrize(
    ("dtype", "table_dtype"), [(BF16, BF16), (BF16, FP32), (FP16, FP16), (FP32, FP32)], ids=str
)
def test_both_sides_of_the_threshold(dtype, table_dtype, rounding, tokens, device):
    x, branch = normal((2, 1, tokens, WIDTH), 0).to(device, dtype)
    modulation = normal((2, 3 * WIDTH), 1).to(device, table_dtype)
    shift, scale, gate = modulation.chunk(3, -1)
    weight = normal((WIDTH,), 2).to(device, table_dtype)
    index = integers((1, tokens), 3, high=2).to(device)
    index[0, 7] = 2  # out of range

    def results(**options):
        return [
            adaln(x, modulation[:1], **options),
            adaln(x, modulation, index=index, **options),
            modulate(x, scale, weight=weight, index=index, norm="rms", **options),
            gated_residual(x, branch, gate, index=index, **options),
            gated_residual_modulate(
                x, branch, gate, scale, shift, weight=weight, index=index, **options
            ),
        ]

    expected = results(rounding=rounding, backend="reference")
    assert_same_bits(results(rounding=rounding, backend="cuda"), expected)
