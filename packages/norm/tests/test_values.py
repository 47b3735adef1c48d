"""The contract's promises about values: fused equals unfused, the order of sums, special values."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from samebits.core import trace
from samebits.core.suite import tensors_of
from samebits.core.testing import assert_same_bits, normal
from samebits.norm import add_rms_norm, layer_norm, oracle, rms_norm
from samebits.norm.contract import fold_count

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def leaves(device, shape, *dtypes):
    """The last one is a weight."""
    shapes = [shape] * (len(dtypes) - 1) + [shape[-1:]]
    return [
        normal(size, seed, dtype=dtype).to(device).requires_grad_()
        for seed, (size, dtype) in enumerate(zip(shapes, dtypes, strict=True))
    ]


def with_gradients(result, inputs):
    outputs = tensors_of(result)
    upstream = [normal(y.shape, 50 + at).to(y) for at, y in enumerate(outputs)]
    return outputs, torch.autograd.grad(outputs, inputs, upstream)


@pytest.mark.parametrize(("dtype", "residual_dtype"), [(BF16, BF16), (FP16, FP32)], ids=str)
def test_add_equals_its_two_steps(dtype, residual_dtype, backend, device):
    x, residual, weight = inputs = leaves(device, (9, 128), dtype, residual_dtype, dtype)
    total = x + residual
    unfused = rms_norm(total, weight, rounding="eager", out_dtype=dtype), total
    fused = add_rms_norm(x, residual, weight, rounding="eager")
    assert_same_bits(with_gradients(fused, inputs), with_gradients(unfused, inputs))


def test_a_master_weight_equals_its_copy(backend, device):
    x, master = leaves(device, (9, 128), BF16, FP32)
    copy = master.detach().to(BF16).requires_grad_()
    expected = with_gradients(rms_norm(x, copy, weight_offset=1.0), (x, copy))
    with torch.autocast(device.type, BF16):
        y = rms_norm(x, master, weight_offset=1.0, weight_dtype=BF16)
    outputs, (grad_x, grad_master) = with_gradients(y, (x, master))
    assert_same_bits((outputs, (grad_x, grad_master.to(BF16))), expected)
    assert not torch.equal(grad_master, grad_master.to(BF16).float())
    assert not torch.equal(rms_norm(x, master, weight_offset=1.0, backend="reference"), y)


def test_4096_rows_against_pieces_of_255(backend, device):
    x, residual, weight = leaves(device, (4096, 4096 if device.type == "cuda" else 8), *[BF16] * 3)
    with torch.no_grad():
        pairs = zip(x.split(255), residual.split(255), strict=True)
        pieces = zip(*(add_rms_norm(*pair, weight) for pair in pairs), strict=True)
        assert_same_bits(add_rms_norm(x, residual, weight), tuple(map(torch.cat, pieces)))


def test_a_row_is_summed_by_neighbours(backend, device):
    x = torch.tensor([[2.0**30, 4, -(2.0**30), 4], [2.0**30, -(2.0**30), 4, 4]], device=device)
    y = layer_norm(x)
    assert y[0, 1] == 2 * y[1, 2] > 0  # the first row's mean is 0, and the second's 2


def test_the_parameters_gradients_are_summed_by_folds():
    width, folds = 8192, fold_count(8192)
    assert (folds, fold_count(4096), fold_count(100), fold_count(1)) == (128, 256, 8192, 32768)
    x, bias = leaves("cpu", (2 * folds + 3, width), FP32, FP32)
    upstream = normal(x.shape, 9)
    (grad,) = torch.autograd.grad(layer_norm(x, None, bias), bias, upstream)
    sums = [sum(upstream[fold::folds]) for fold in range(folds)]
    while len(sums) > 1:
        sums = [left + right for left, right in zip(sums[::2], sums[1::2], strict=True)]
    assert_same_bits(grad, sums[0])
    assert not torch.equal(grad, sum(upstream))


def test_trailing_padding_leaves_the_weights_gradient_alone(backend, device):
    x, weight = leaves(device, (70, 128), FP32, FP32)
    upstream = normal(x.shape, 9).to(device)
    upstream[41:] = 0
    padded = torch.autograd.grad(rms_norm(x, weight), weight, upstream)
    assert_same_bits(padded, torch.autograd.grad(rms_norm(x[:41], weight), weight, upstream[:41]))


def test_special_rows(backend, device):
    x = normal((5, 40), 0).to(device)
    x[0], x[1, 3], x[2, 3], x[3, 3] = 0.0, math.nan, math.inf, 1e30
    y = rms_norm(x)
    assert (y[0] == 0).all()
    assert y[1].isnan().all()
    assert y[2].isnan().nonzero().tolist() == [[3]]
    assert (y[2:4].nan_to_num() == 0).all()
    assert_same_bits(y[4], rms_norm(x[4]))


def test_float16_squares_do_not_overflow(backend, device):
    x = torch.full((1, 128), 60000.0, dtype=FP16, device=device)
    assert (rms_norm(x) == 1).all()


def test_a_large_mean_does_not_cancel_the_variance():
    x = normal((4, 1000), 0, std=0.1) + 100
    assert (layer_norm(x) - oracle.layer_norm(x.double())).abs().max() < 2e-4


def test_a_loss_on_the_sum_alone_runs_no_backward():
    x, residual, weight = leaves("cpu", (3, 8), BF16, FP32, BF16)
    with trace() as records:
        add_rms_norm(x, residual, weight)[1].sum().backward()
    assert [record.direction for record in records] == ["forward"]
    assert_same_bits((x.grad, residual.grad), (torch.ones_like(x), torch.ones_like(residual)))
    assert weight.grad is None


def test_the_two_gradients_of_an_add_accumulate_apart():
    x, residual, weight = leaves("cpu", (3, 8), FP32, FP32, FP32)
    add_rms_norm(x, residual, weight)[0].sum().backward()
    before = residual.grad.clone()
    x.sum().backward()
    assert_same_bits(residual.grad, before)


def test_out_takes_y_and_the_sum(backend, device):
    inputs = leaves(device, (3, 512), BF16, FP32, BF16)
    with torch.no_grad():
        expected = add_rms_norm(*inputs)
        for _ in range(3):  # the third call takes the fast path
            out = tuple(torch.full_like(each, math.nan) for each in expected)
            y, total = add_rms_norm(*inputs, out=out)
            assert y is out[0]
            assert total is out[1]
            assert_same_bits(out, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_offloading_change_nothing(reentrant, device):
    def gradients(run):
        inputs = leaves(device, (3, 64), BF16, BF16, BF16)
        y, total = run(*inputs)
        (y * total).sum().backward()
        return [x.grad for x in inputs]

    expected = gradients(add_rms_norm)
    found = gradients(lambda *inputs: checkpoint(add_rms_norm, *inputs, use_reentrant=reentrant))
    assert_same_bits(found, expected)
    with torch.autograd.graph.save_on_cpu():
        assert_same_bits(gradients(add_rms_norm), expected)


def test_a_program_exported_without_gradients_can_be_trained():
    class Norm(torch.nn.Module):
        def forward(self, x, weight):
            return rms_norm(x, weight)

    inputs = tuple(leaves("cpu", (3, 8), FP32, FP32))
    with torch.no_grad():
        exported = torch.export.export(Norm(), inputs).module()
    expected = with_gradients(rms_norm(*inputs), inputs)
    assert_same_bits(with_gradients(exported(*inputs), inputs), expected)
