"""A result's bits follow from its own row of x and its own row of the weight."""

import pytest
import torch
from torch.nn import functional

from samebits.core.testing import assert_same_bits
from samebits.matmul import linear

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BATCHES = (1, 2, 17, 33, 128, 257, 1024)


@pytest.mark.sanitize
@pytest.mark.parametrize("n", [8, 128])
def test_a_row_among_any_number_of_others(n, backend, device, make):
    x, weight, bias, upstream = make((1024,), (n, 1024 if device.type == "cuda" else 24), bias=True)

    def last_of(count):
        rows = x[-count:].requires_grad_()
        result = linear(rows, weight, bias, out_dtype=FP32)
        return result[-1], torch.autograd.grad(result, rows, upstream[-count:].float())[0][-1]

    alone = last_of(1)
    for count in BATCHES[1:]:
        assert_same_bits(last_of(count), alone, label=f"among {count}")


def test_pytorch_changes_bits_on_rows_that_keep_ours(backend, device, make):
    """cuBLAS splits k for few rows, and a CPU's library has another loop for one."""
    on_gpu = device.type == "cuda"
    x, weight, _ = make((1024,), (1024, 8192)) if on_gpu else make((16,), (16, 256), FP32)
    counts = (1, 16, 64) if on_gpu else (1,)
    theirs, ours = functional.linear(x, weight), linear(x, weight)
    assert not all(torch.equal(functional.linear(x[:m], weight), theirs[:m]) for m in counts)
    for m in counts:
        assert_same_bits(linear(x[:m], weight), ours[:m])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize(("n", "k"), [(4096, 1024), (2880, 2880), (1001, 520), (200, 333)])
def test_every_batch_size_at_a_models_width(n, k, dtype, kernels, make, differentiate):
    x, weight, upstream = make((4100,), (n, k), dtype)
    whole = differentiate(linear, x, weight, upstream=upstream, out_dtype=FP32)
    for count in (*BATCHES, 16, 64, 65, 512):
        rows = slice(7, 7 + count)
        part = differentiate(linear, x[rows], weight, upstream=upstream[rows], out_dtype=FP32)
        assert_same_bits(part[:2], [whole[0][rows], whole[1][rows]], label=f"{count} rows")


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_joined_and_sharded_weights(dtype, backend, make, differentiate):
    x, weight, bias, upstream = make((5,), (88, 40), dtype, bias=True)
    result, _, *grads = differentiate(linear, x, weight, bias, upstream=upstream, out_dtype=FP32)
    for columns in (slice(0, 64), slice(64, 87), slice(87, 88)):
        shard = (weight[columns], bias[columns])
        part = differentiate(linear, x, *shard, upstream=upstream[:, columns], out_dtype=FP32)
        assert_same_bits(part[0], result[:, columns])
        assert_same_bits(part[2:], [grad[columns] for grad in grads])


@pytest.mark.parametrize("shape", [(40, 72), (21, 77)])
def test_a_weight_stored_either_way_round(shape, backend, make, differentiate):
    x, weight, upstream = make((5,), shape)
    stored_transposed = weight.T.contiguous().T
    results = differentiate(linear, x, stored_transposed, upstream=upstream, out_dtype=FP32)
    assert_same_bits(results, differentiate(linear, x, weight, upstream=upstream, out_dtype=FP32))
    assert results[2].stride() == stored_transposed.stride()


def test_a_weight_with_no_unit_stride(backend, make, differentiate):
    x, wide, upstream = make((5,), (16, 48))
    views = (x[:, ::2], wide[:, ::2])
    assert_same_bits(
        differentiate(linear, *views, upstream=upstream),
        differentiate(linear, *(view.contiguous() for view in views), upstream=upstream),
    )


def test_neighbours_that_overflow_change_nothing(backend, make, differentiate):
    x, weight, upstream = make((5,), (24, 40))
    clean = differentiate(linear, x, weight, upstream=upstream)
    x[1], x[3], upstream[1], upstream[3] = torch.inf, torch.nan, torch.nan, -torch.inf
    dirty = differentiate(linear, x, weight, upstream=upstream)
    assert_same_bits([t[::2] for t in dirty[:2]], [t[::2] for t in clean[:2]])
    weight[5] = torch.nan
    assert_same_bits(linear(x, weight)[::2, 6:], clean[0][::2, 6:])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("k", [64, 192, 256])
def test_a_sum_that_underflows_has_one_sign(k, dtype, kernels, device):
    x = torch.full((2048, k), -(2.0**-100), dtype=dtype, device=device)
    assert_same_bits(linear(x[:1], -x), linear(x, -x)[:1])


@pytest.mark.gpu
def test_weight_and_bias_gradients_repeat(kernels, make, differentiate):
    *inputs, upstream = make((5000,), (520, 1024), bias=True)
    first = differentiate(linear, *inputs, upstream=upstream)
    for _ in range(5):
        assert_same_bits(differentiate(linear, *inputs, upstream=upstream), first)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(14336, 64), (64, 14336)])
def test_more_than_two_billion_elements(n, k, kernels, device, make, differentiate):
    x, weight, upstream = make((48,), (n, k))
    tall_x, tall_upstream = x.new_zeros(150_016 + 48, k), x.new_zeros(150_016 + 48, n)
    tall_x[-48:], tall_upstream[-48:] = x, upstream
    result, grad_x, grad_weight = differentiate(linear, tall_x, weight, upstream=tall_upstream)
    alone = differentiate(linear, x, weight, upstream=upstream)
    assert_same_bits([result[-48:], grad_x[-48:], grad_weight], alone)
