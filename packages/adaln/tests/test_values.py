"""README.md's arithmetic, spelled out again one float32 at a time, and the hard cases."""

import numpy as np
import pytest
import torch

from samebits.adaln import adaln, gated_residual, gated_residual_modulate, modulate, oracle
from samebits.core.check import error_against
from samebits.core.testing import assert_same_bits, integers, normal

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def leaf(shape, seed, device, dtype=FP32):
    return normal(shape, seed, dtype=dtype).to(device).requires_grad_()


def tree(values):
    values = list(values)
    while len(values) & (len(values) - 1):
        values.append(np.float32(0))
    while half := len(values) // 2:
        values = [values[at] + values[at + half] for at in range(half)]
    return values[0]


def fold(terms):
    total = torch.zeros(())
    for term in terms:
        total = total + term
    return total


@pytest.mark.parametrize("width", [5, 64, 1100])
def test_forward_is_the_stated_arithmetic(width, backend, device):
    x, modulation = normal((1, 1, width), 0, std=3.0), normal((1, 3 * width), 1)
    row, (shift, scale, _) = x[0, 0].numpy(), modulation.view(3, width).numpy()
    size, one = np.float32(width), np.float32(1)
    centred = row - tree(row) / size
    rstd = one / np.sqrt(tree(centred * centred) / size + np.float32(1e-6))
    expected = (centred * rstd) * (one + scale) + shift
    y, _ = adaln(x.to(device), modulation.to(device))
    assert_same_bits(y[0, 0], torch.from_numpy(expected))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_eager_rounding_is_that_of_eager_pytorch(dtype, backend, device):
    x, modulation = leaf((2, 3, 96), 0, device, dtype), leaf((2, 288), 1, device, dtype)
    shift, scale, gate = modulation[:, None].chunk(3, -1)
    normalised = modulate(x, torch.zeros_like(scale))
    expected = normalised * (1 + scale) + shift
    assert_same_bits(adaln(x, modulation, rounding="eager")[0], expected)
    assert not torch.equal(adaln(x, modulation)[0], expected)
    assert_same_bits(gated_residual(x, expected, gate, rounding="eager"), x + gate * expected)


@pytest.mark.parametrize(("grad_order", "tile"), [("tiled", 32), ("sequential", 70)])
def test_a_bank_adds_its_tokens_in_the_stated_order(grad_order, tile, backend, device):
    x, modulation = normal((1, 70, 8), 0).to(device), leaf((2, 24), 1, device)
    index, upstream = integers((1, 70), 2, high=2), normal((1, 70, 8), 3)
    _, gate = adaln(x, modulation, index.to(device), grad_order=grad_order)
    (grad,) = torch.autograd.grad(gate, modulation, upstream.to(device))
    tiles = list(zip(upstream[0].split(tile), index[0].split(tile), strict=True))
    expected = [fold(fold(terms[banks == bank]) for terms, banks in tiles) for bank in (0, 1)]
    assert_same_bits(grad[:, 16:], torch.stack(expected))
    assert_same_bits(grad[:, :16], torch.zeros(2, 16))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool], ids=str)
@pytest.mark.parametrize("shape", [(2, 3), (1, 3), (3,)], ids=str)
def test_each_sample_and_bank_has_its_own_row(dtype, shape, backend, device):
    x, both = normal((2, 3, 16), 0).to(device), normal((4, 96), 1).to(device)
    modulation = both[:, 48:]  # a row stride of 6H
    index = torch.tensor([0, 1, 1, 1, 0, 0], device=device)[: np.prod(shape)].view(shape)
    chosen = index.bool()[..., None]
    first, second = adaln(x, modulation[:2]), adaln(x, modulation[2:])
    expected = [
        torch.where(chosen, b, a).expand(2, 3, 16) for a, b in zip(first, second, strict=True)
    ]
    assert_same_bits(list(adaln(x, modulation, index.to(dtype))), expected)
    assert_same_bits(first[0][1:], adaln(x[1:], modulation[1:2].contiguous())[0])


def test_a_bank_that_no_token_selects_gets_plus_zero(backend, device):
    x, modulation = leaf((2, 3, 8), 0, device), leaf((4, 24), 1, device)
    modulation.data[:2] = torch.nan
    y, gate = adaln(x, modulation, torch.ones(1, 3, dtype=torch.int32, device=device))
    (-y.sum() - gate.sum()).backward()
    assert_same_bits(modulation.grad[:2], torch.zeros(2, 24))
    assert (modulation.grad[2:, :8] == -3).all()
    assert x.grad.isfinite().all()


@pytest.mark.sanitize
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("width", [8, 9])
@pytest.mark.parametrize(("dtype", "bits"), [(BF16, 0x7F81), (FP16, 0x7C01)], ids=["bf16", "fp16"])
def test_the_gate_is_a_copy_of_bits(indexed, width, dtype, bits, backend, device):
    x = normal((1, 2, width), 0, dtype=dtype).to(device)
    modulation = torch.full((1 + indexed, 3 * width), bits, dtype=torch.int16, device=device)
    index = torch.tensor([[0, 1]], device=device) if indexed else None
    _, gate = adaln(x, modulation.view(dtype), index)
    assert gate.shape == (1, 1 + indexed, width)
    assert (gate.view(torch.int16) == bits).all()


def test_a_constant_row_is_finite(backend, device):
    x = torch.full((1, 1, 3072), 0.1, device=device, requires_grad=True)
    modulation = leaf((1, 9216), 1, device)
    y, _ = adaln(x, modulation)
    grads = torch.autograd.grad(y, (x, modulation), normal(y.shape, 2).to(y))
    assert all(tensor.isfinite().all() for tensor in (y, *grads))
    torch.testing.assert_close(y[0], modulation[:, :3072], rtol=0, atol=1e-4)


def test_a_large_mean_stays_close_to_float64(backend, device):
    """Half a float32 step at 100 is 3.8e-5 of the spread; E[x^2] - mean^2 would be off by 5%."""
    x, modulation = normal((1, 2, 3072), 0, std=0.1) + 100, normal((1, 9216), 1)
    y, _ = adaln(x.to(device), modulation.to(device))
    assert error_against(y, oracle.adaln(x.double(), modulation.double())[0], "relative") < 1e-4


@pytest.mark.parametrize("indexed", [False, True])
def test_a_sequence_of_length_zero(indexed, backend, device):
    x, modulation = leaf((2, 0, 8), 0, device), leaf((2 + 2 * indexed, 24), 1, device)
    index = torch.zeros(1, 0, dtype=torch.int64, device=device) if indexed else None
    y, gate = adaln(x, modulation, index)
    (y.sum() + gate.sum()).backward()
    assert_same_bits(gate, x if indexed else modulation[:, None, 16:])
    assert y.shape == x.grad.shape == x.shape
    expected = torch.zeros(modulation.shape)
    expected[:, 16:] = float(not indexed)
    assert_same_bits(modulation.grad, expected)


def test_adaln_is_modulate_with_its_rows(backend, device):
    x, modulation = leaf((2, 3, 24), 0, device, BF16), leaf((2, 72), 1, device, BF16)
    shift, scale, _ = modulation.chunk(3, -1)
    upstream = normal(x.shape, 2).to(x)

    def results(y):
        return y, torch.autograd.grad(y, (x, modulation), upstream)

    assert_same_bits(results(modulate(x, scale, shift)), results(adaln(x, modulation)[0]))


@pytest.mark.parametrize("rows", [(1,), (1, 1), (2,), (2, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_every_form_of_table_is_close_to_float64(rows, norm, backend, device):
    shapes = dict.fromkeys(("residual", "branch"), (2, 3, 24)) | {"weight": (24,)}
    shapes |= dict.fromkeys(("gate", "scale", "shift"), (*rows, 24))

    def results(function, dtype):
        inputs = {
            name: leaf(shape, at, device, dtype) for at, (name, shape) in enumerate(shapes.items())
        }
        outputs = function(**inputs, norm=norm)
        upstream = [normal(out.shape, 9 + at).to(out) for at, out in enumerate(outputs)]
        return *outputs, *torch.autograd.grad(outputs, [*inputs.values()], upstream)

    exact = results(oracle.gated_residual_modulate, torch.float64)
    for actual, expected in zip(results(gated_residual_modulate, FP32), exact, strict=True):
        assert error_against(actual, expected, "relative") < 1e-6


@pytest.mark.parametrize(("dtype", "rounding"), [(BF16, "eager"), (FP16, "once"), (FP32, "once")])
@pytest.mark.parametrize("used", [slice(2), slice(1), slice(1, 2)], ids=["both", "first", "second"])
def test_the_fused_form_has_the_bits_of_two_calls(dtype, rounding, used, backend, device):
    length = 100 if device.type == "cuda" else 3
    shapes = [(2, length, 40)] * 2 + [(3, 40)] * 3 + [(40,)]
    leaves = [leaf(shape, seed, device, dtype) for seed, shape in enumerate(shapes)]
    residual, branch, gate, scale, shift, weight = leaves
    options = {"index": integers((length,), 7, high=3).to(device), "rounding": rounding}
    upstream = [normal(shapes[0], seed).to(residual) for seed in (8, 9)]
    for grad in upstream:
        grad[0, 1] = -0.0

    def results(*outputs):
        grads = torch.autograd.grad(outputs[used], leaves, upstream[used], materialize_grads=True)
        return outputs, grads

    updated = gated_residual(residual, branch, gate, **options)
    expected = results(updated, modulate(updated, scale, shift, weight=weight, **options))
    fused = gated_residual_modulate(residual, branch, gate, scale, shift, weight=weight, **options)
    assert_same_bits(results(*fused), expected)
