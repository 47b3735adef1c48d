"""The gated norm has the bits of the plain one times swiglu's SiLU, as its README says."""

import pytest
import torch

from samebits.core.testing import assert_same_bits, normal
from samebits.norm import gated_rms_norm, rms_norm
from samebits.swiglu import silu


@pytest.mark.parametrize(("rounding", "between"), [("once", torch.float32), ("eager", None)])
def test_gated_equals_its_steps(rounding, between, backend, device):
    *rows, upstream = normal((3, 9, 128), 0, std=4.0, dtype=torch.bfloat16).to(device)
    x, gate, weight = inputs = [each.clone().requires_grad_() for each in (*rows, upstream[0])]
    normalized = rms_norm(x, weight, rounding=rounding, out_dtype=between)
    unfused = (normalized * silu(gate, out_dtype=torch.float32)).to(x.dtype)
    fused = gated_rms_norm(x, gate, weight, rounding=rounding)
    assert_same_bits(*((y, torch.autograd.grad(y, inputs, upstream)) for y in (fused, unfused)))
