"""Accuracy, shapes, dtypes, autocast and autograd."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from samebits.core.check import error_against
from samebits.core.testing import assert_same_bits, integers
from samebits.matmul import grouped_linear, linear, oracle

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.sanitize
@settings(max_examples=12)
@given(
    rows=st.lists(st.integers(1, 6), max_size=3),
    n=st.integers(1, 70),
    k=st.integers(1, 140),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    transposed=st.booleans(),
)
def test_small_integers_are_exact(rows, n, k, dtype, transposed, backend, device, differentiate):
    shapes = [(*rows, k), (k, n) if transposed else (n, k), (n,), (*rows, n)]
    x, weight, bias, upstream = (
        (integers(shape, seed, high=9) - 4).to(device, dtype) for seed, shape in enumerate(shapes)
    )
    inputs = (x, weight.T if transposed else weight, bias)
    exact = differentiate(oracle.linear, *(t.double() for t in inputs), upstream=upstream)
    for ours, theirs in zip(differentiate(linear, *inputs, upstream=upstream), exact, strict=True):
        assert torch.equal(ours, theirs.to(dtype))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (3, 0, 8), (3, 8, 0), (0, 0, 0)])
def test_any_size_may_be_zero(m, n, k, backend, make, differentiate):
    *inputs, upstream = make((m,), (n, k), bias=True)
    upstream = upstream.round()
    ours = differentiate(linear, *inputs, upstream=upstream)
    exact = differentiate(
        oracle.linear, *(t.cpu().double() for t in inputs), upstream=upstream.cpu()
    )
    assert all(torch.equal(a.cpu().double(), b) for a, b in zip(ours, exact, strict=True))


@pytest.fixture
def tf32_allowed():
    usual = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(usual)


@pytest.mark.parametrize("rows", [1, 64])
def test_float32_never_runs_as_tf32(rows, backend, device, tf32_allowed, differentiate):
    one = torch.eye(rows, device=device)
    results = differentiate(linear, one, one * 2049, upstream=one)
    assert torch.equal(results[0], one * 2049)
    assert torch.equal(results[1], one * 2049)
    assert torch.equal(differentiate(linear, one * 2049, one, upstream=one)[2], one * 2049)


def test_the_bias_is_added_before_the_only_rounding(backend, device):
    x = torch.tensor([1.0078125] + [0.0] * 7, dtype=BF16, device=device)
    bias = x.new_full((1,), -1.015625)
    assert linear(x, x[None], bias).item() == 2.0**-14
    assert linear(x, x[None], bias.float() + 2.0**-20).item() == 2.0**-14 + 2.0**-20


@pytest.fixture
def cublas_sums_in_float32():
    cublas = torch.backends.cuda.matmul
    names = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("bf16", "fp16")]
    usual = {name: getattr(cublas, name) for name in names}
    for name in names:
        setattr(cublas, name, False)
    yield
    for name, value in usual.items():
        setattr(cublas, name, value)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "excess"), [(BF16, 2e-5), (FP16, 5e-4)])
@pytest.mark.parametrize("m", [16, 2048])
@pytest.mark.usefixtures("cublas_sums_in_float32")
def test_errors_are_those_of_cublas(m, dtype, excess, kernels, make, differentiate):
    """With many rows cuBLAS sums in our order, so a product's error may not exceed its own.

    With few rows it splits k, and torch sums a bias gradient in an order of its own. A few more of
    our results then round the wrong way, which adds at most `excess` to the error.
    """
    *inputs, upstream = make((m,), (2048, 4096), dtype, bias=True)
    exact = differentiate(functional.linear, *(t.double() for t in inputs), upstream=upstream)
    ours = differentiate(linear, *inputs, upstream=upstream)
    theirs = differentiate(functional.linear, *inputs, upstream=upstream)
    for mine, cublas, right in zip(ours, theirs, exact, strict=True):
        limit = 1 if m == 2048 and mine.ndim == 2 else 1 + excess
        assert (mine - right).norm() <= limit * (cublas - right).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("k", [1024, 18944])
def test_an_unrounded_error_grows_as_the_readme_says(k, dtype, kernels, make):
    x, weight, _ = make((16,), (128, k), dtype)
    exact = x.double() @ weight.double().T
    error = (linear(x, weight, out_dtype=FP32) - exact).norm() / exact.norm()
    assert error < (2e-8 * k**0.5 if dtype is FP32 else 1.3e-9 * k)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_long_sum_is_accurate(dtype, backend, make):
    x, weight, _ = make((4,), (16, 2048), dtype)
    exact = oracle.linear(x.double(), weight.double())
    assert error_against(linear(x, weight, out_dtype=FP32), exact, "relative") < 2.0**-17


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_float32_masters_under_autocast_equal_their_copies(
    dtype, backend, device, make, differentiate
):
    *masters, upstream = make((3,), (16, 24), FP32, bias=True)
    copies = [master.to(dtype) for master in masters]
    result, *grads = differentiate(linear, *copies, upstream=upstream)
    unrounded = linear(*copies, out_dtype=FP32)
    with torch.autocast(device.type, dtype=dtype):
        results = differentiate(linear, *masters, upstream=upstream)
        assert_same_bits(linear(*masters, out_dtype=FP32), unrounded)
    assert_same_bits(results, [result, *(grad.float() for grad in grads)])


@pytest.mark.parametrize("dtype", [FP32, FP16])
def test_autocast_may_be_switched_between_calls(dtype, backend, device, make):
    """Often enough for the fast path to have a plan for each."""
    x, weight, offsets, _ = make((3,), (1, 16, 24), dtype, offsets=(0, 3))
    dense = weight[0]
    expected = {False: linear(x, dense), True: linear(x.bfloat16(), dense.bfloat16())}
    for enabled in (False, False, False, True, True, True, False, True):
        with torch.autocast(device.type, dtype=BF16, enabled=enabled):
            assert_same_bits(linear(x, dense), expected[enabled])
            assert_same_bits(grouped_linear(x, weight, offsets), expected[enabled])


def test_a_compiled_call_follows_autocast(device, make):
    x, weight, _ = make((3,), (16, 24), FP32)
    torch.compiler.reset()
    compiled = torch.compile(linear, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(x, weight), linear(x, weight))
    with torch.autocast(device.type, dtype=BF16):
        result = compiled(x, weight)
    assert_same_bits(result, linear(x.bfloat16(), weight.bfloat16()))


@pytest.mark.parametrize("wanted", range(3), ids=["x", "weight", "bias"])
def test_one_gradient_alone(wanted, backend, make, differentiate):
    *inputs, upstream = make((3,), (16, 24), bias=True)
    expected = differentiate(linear, *inputs, upstream=upstream)[1 + wanted]
    inputs[wanted].requires_grad_()
    linear(*inputs).backward(upstream)
    assert_same_bits(inputs[wanted].grad, expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_x_is_saved_only_for_the_weights_gradient(frozen, compiled, backend, make, differentiate):
    x, weight, bias, upstream = make((3,), (16, 24), bias=True)
    expected = differentiate(linear, x, weight, bias, upstream=upstream)
    torch.compiler.reset()
    run = torch.compile(linear, backend="aot_eager", fullgraph=True) if compiled else linear
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: shapes.append(saved.shape) or saved, lambda saved: saved
    ):
        result = run(x.requires_grad_(), weight.requires_grad_(not frozen), bias.requires_grad_())
    assert (x.shape in shapes) != frozen
    assert_same_bits(torch.autograd.grad(result, (x, bias), upstream), tuple(expected[1::2]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_offloading_change_nothing(reentrant, device, make, differentiate):
    *inputs, upstream = make((3,), (16, 24), bias=True, transposed=True)
    expected = differentiate(linear, *inputs, upstream=upstream)
    leaves = [tensor.requires_grad_() for tensor in inputs]
    result = checkpoint(linear, *leaves, use_reentrant=reentrant)
    result.backward(upstream)
    assert_same_bits([result, *(leaf.grad for leaf in leaves)], expected)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.cpu().contiguous(), lambda x: x.to(device)
    ):
        assert_same_bits(differentiate(linear, *inputs, upstream=upstream), expected)


def test_the_result_may_be_changed_in_place(device, make, differentiate):
    *inputs, upstream = make((2, 3), (16, 24))
    assert_same_bits(
        differentiate(lambda *x: linear(*x).relu_(), *inputs, upstream=upstream),
        differentiate(lambda *x: linear(*x).relu(), *inputs, upstream=upstream),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(1024, 2048), (1001, 2045), (4, 512, 1024)])
def test_only_results_and_gradients_are_allocated(shape, transposed, kernels, make, differentiate):
    offsets = (0, 3, 3, 9, 16) if len(shape) == 3 else None
    *inputs, upstream = make((16,), shape, transposed=transposed, offsets=offsets)
    torch.cuda.reset_peak_memory_stats()
    results = differentiate(grouped_linear if offsets else linear, *inputs, upstream=upstream)
    assert results[2].stride() == inputs[1].stride()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < inputs[1].nbytes / 8
    torch.cuda.reset_peak_memory_stats()
    (grouped_linear if offsets else linear)(*inputs)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < inputs[1].nbytes / 8
