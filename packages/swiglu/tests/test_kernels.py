"""Shapes, views and packings: none changes a bit, and none is copied without need."""

from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.core import use_backend
from samebits.core.testing import assert_same_bits, normal
from samebits.swiglu import packed_swiglu, silu, swiglu
from samebits.swiglu.benchmarks import GPT_OSS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def evaluate(run, inputs, upstream):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = run(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, upstream)


def pack(gate, up, interleaved):
    return torch.stack([gate, up], -1).flatten(-2) if interleaved else torch.cat([gate, up], -1)


def placed(tensor, device, offset=0, row_gap=0, slab_gap=0):
    """The same values in a view, with NaN between them."""
    slabs, rows, width = tensor.shape
    strides = ((rows + slab_gap) * (width + row_gap), width + row_gap, 1)
    room = torch.full((offset + slabs * strides[0],), torch.nan, dtype=tensor.dtype, device=device)
    return room.as_strided(tensor.shape, strides, offset).copy_(tensor)


def check_layout(packing, shape, dtype, options, placements, device):
    """The reference sees contiguous, separate tensors on the CPU."""
    gate, up = (normal(shape, seed, std=5.0, dtype=dtype) for seed in (1, 2))
    upstream = normal(shape, 3, dtype=options.get("out_dtype") or dtype)
    if packing == "gate only":
        run, inputs = partial(silu, out_dtype=options.get("out_dtype")), [gate]
    else:
        run, inputs = partial(swiglu, **options), [gate, up]
    expected = evaluate(partial(run, backend="reference"), inputs, upstream)
    if packing in ("halves", "interleaved"):
        interleaved = packing == "interleaved"
        run = partial(packed_swiglu, interleaved=interleaved, **options)
        inputs = [pack(gate, up, interleaved)]
        expected = (expected[0], pack(*expected[1:], interleaved))
    *inputs, upstream = (
        placed(tensor, device, *where)
        for tensor, where in zip([*inputs, upstream], placements, strict=False)
    )
    actual = evaluate(run, inputs, upstream)
    assert_same_bits(actual, expected, label=f"{packing} {shape} {dtype} {options}")
    assert actual[0].is_contiguous()


PACKINGS = ["gate only", "separate", "halves", "interleaved"]
GAPS = st.sampled_from([0, 0, 1, 4, 8])


@pytest.mark.parametrize("packing", PACKINGS)
@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.sampled_from([1, 7, 64, 100, 2056])),
    placements=st.tuples(*[st.tuples(GAPS, GAPS, st.integers(0, 1))] * 3),
)
def test_any_view_matches_the_reference(packing, backend, device, shape, placements):
    check_layout(packing, shape, BF16, {}, placements, device)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("packing", PACKINGS)
def test_every_kernel_matches_the_reference(packing, dtype, kernels, device):
    forms = list(product((dtype, FP32), ("once", "eager"), ({}, GPT_OSS)))
    if kernels == "triton":  # each costs a compilation, and they share their source
        forms = {BF16: forms[3::3], FP16: forms[2::3], FP32: forms[:1]}[dtype]
    for out_dtype, rounding, formula in forms:
        options = {"out_dtype": out_dtype, "rounding": rounding, **formula}
        check_layout(packing, (1, 3, 248), dtype, options, [()] * 3, device)


@pytest.mark.sanitize
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("shape", [(1, 300, 3), (2, 35, 192), (1, 2, 8203)], ids=str)
def test_rows_of_many_tiles_and_tiles_of_many_rows(shape, packing, kernels, device):
    for placements in ([()] * 3, [(8, 8, 0), (0, 16, 0), ()], [(1, 3, 1), (), (3, 0, 1)]):
        check_layout(packing, shape, BF16, {}, placements, device)


@pytest.mark.parametrize("shape", [(), (1,), (5,), (2, 1, 3, 1, 2, 4), (0,), (3, 0), (2, 0, 4)])
def test_any_rank_and_empty_inputs(shape, backend, device):
    gate, up, upstream = (normal(shape, seed).to(device) for seed in (1, 2, 3))
    flat = evaluate(swiglu, [gate.flatten(), up.flatten()], upstream.flatten())
    result, grad_gate, grad_up = (tensor.view(shape) for tensor in flat)
    assert_same_bits(evaluate(swiglu, [gate, up], upstream), (result, grad_gate, grad_up))
    assert_same_bits(silu(gate) * up, result)
    for interleaved in (False, True) if shape else ():
        run = partial(packed_swiglu, interleaved=interleaved)
        actual = evaluate(run, [pack(gate, up, interleaved)], upstream)
        assert_same_bits(actual, (result, pack(grad_gate, grad_up, interleaved)))


def test_expanded_stepped_and_shared_inputs(backend, device):
    base, upstream = normal((6, 32), 1).to(device), normal((6, 16), 2).to(device)
    half = base[:, :16]
    for inputs in ([base[:, ::2], base[:, 1::2]], [half[:1].expand(6, 16), half], [half, half]):
        copies = [tensor.contiguous() for tensor in inputs]
        assert_same_bits(evaluate(swiglu, inputs, upstream), evaluate(swiglu, copies, upstream))


@pytest.mark.parametrize("wanted", [0, 1], ids=["gate", "up"])
def test_one_input_alone_gets_its_gradient(wanted, backend, device):
    *inputs, upstream = (normal((3, 40), seed).to(device) for seed in (1, 2, 3))
    expected = evaluate(swiglu, inputs, upstream)[1 + wanted]
    inputs[wanted].requires_grad_()
    torch.compiler.reset()
    for run in (swiglu, torch.compile(swiglu, fullgraph=True, backend="aot_eager")):
        assert_same_bits(torch.autograd.grad(run(*inputs), inputs[wanted], upstream)[0], expected)


def test_only_the_inputs_are_saved(backend, device):
    gate, up = (normal((4, 32), seed).to(device).requires_grad_() for seed in (1, 2))
    for run, inputs in ((silu, [gate]), (swiglu, [gate, up]), (packed_swiglu, [gate])):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            run(*inputs)
        assert list(map(id, saved)) == list(map(id, inputs))


def test_views_with_unit_last_stride_are_read_in_place(kernels, device):
    room = normal((3, 9, 6 * 40 + 1), 1, dtype=BF16).to(device)
    gate, up, both = room[:, 2:, 1:41], room[:, 1:8, 80:120], room[:, 2:, 1:81]
    upstream = room[:, :7, 3:43]

    def copies(run, *inputs):
        copy = mock.Mock(wraps=torch.Tensor.contiguous)
        with mock.patch.object(torch.Tensor, "contiguous", lambda tensor: copy(tensor)):
            evaluate(run, inputs, upstream)
        return copy.call_count

    assert copies(swiglu, gate, up) == 0
    assert copies(packed_swiglu, both) == 0
    assert copies(partial(packed_swiglu, interleaved=True), both) == 0
    assert copies(silu, both[..., ::2]) > 0


@pytest.mark.gpu
def test_more_than_two_billion_elements(device):
    """One test, so that parallel workers don't each hold its 12 GiB."""
    data = torch.randn(150_000, 14_336, dtype=BF16, device=device)
    some = torch.tensor([0, 74_898, 74_899, 149_796, 149_797, 149_999], device=device)
    runs = [
        lambda x: swiglu(x, x.detach()),
        packed_swiglu,
        partial(packed_swiglu, interleaved=True),
    ]
    for backend in ("triton", "cuda"):
        for run, width in zip(runs, (14_336, 7168, 7168), strict=True):
            with use_backend(backend):
                picked = [tensor[some] for tensor in evaluate(run, [data], data[:, :width])]
                assert_same_bits(picked, evaluate(run, [data[some]], data[some, :width]))
            torch.cuda.empty_cache()
