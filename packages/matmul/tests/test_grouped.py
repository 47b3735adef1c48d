"""A group has the bits of `linear` on its rows, and a row in no group has no effect."""

from functools import partialmethod
from itertools import accumulate, pairwise

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from samebits.core.testing import assert_same_bits
from samebits.matmul import grouped_linear, linear, oracle

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def dirty_memory(monkeypatch):
    """New tensors hold NaN, so an element that a backend leaves unwritten shows."""

    def allocate(*arguments, usual, **options):
        tensor = usual(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    for name in ("new_empty", "new_empty_strided"):
        method = partialmethod(allocate, usual=getattr(torch.Tensor, name))
        monkeypatch.setattr(torch.Tensor, name, method)


@pytest.fixture
def assert_groups_match_linear(make, differentiate, dirty_memory):
    def check(sizes, n, k, dtype=BF16, before=0, after=0, transposed=False, out_dtype=FP32):
        bounds = [*accumulate(sizes, initial=before)]
        x, weight, offsets, bias, upstream = make(
            (bounds[-1] + after,),
            (len(sizes), n, k),
            dtype,
            bias=True,
            transposed=transposed,
            offsets=bounds,
        )
        for outside in (slice(before), slice(bounds[-1], None)):
            x[outside], upstream[outside] = torch.nan, torch.nan
        results = differentiate(
            grouped_linear, x, weight, offsets, bias, upstream=upstream, out_dtype=out_dtype
        )
        expected = [torch.zeros_like(tensor) for tensor in results]
        for expert, (start, stop) in enumerate(pairwise(bounds)):
            if start < stop:
                rows = slice(start, stop)
                own = (x[rows], weight[expert], bias[expert])
                parts = differentiate(linear, *own, upstream=upstream[rows], out_dtype=out_dtype)
                for whole, at, part in zip(
                    expected, (rows, rows, expert, expert), parts, strict=True
                ):
                    whole[at] = part
        assert_same_bits(results, expected)
        assert all(tensor.isfinite().all() for tensor in results)

    return check


@pytest.mark.sanitize
@pytest.mark.parametrize("transposed", [False, True])
def test_uneven_and_empty_groups_on_dirty_memory(
    transposed, backend, device, assert_groups_match_linear
):
    n, k = (264, 328) if device.type == "cuda" else (8, 8)
    shrink = 8 if transposed and device.type == "cpu" else 1
    sizes = [size // shrink for size in (162, 0, 2577, 446, 0, 83)]
    assert_groups_match_linear(sizes, n, k, after=150, transposed=transposed)


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "n", "k"), [(BF16, 72, 24), (FP16, 21, 13), (FP32, 8, 20)])
def test_rows_before_the_first_offset(dtype, n, k, backend, assert_groups_match_linear):
    """As on a rank that holds only some of the experts."""
    assert_groups_match_linear((1, 18), n, k, dtype, before=17, after=1, out_dtype=None)


@pytest.mark.parametrize("rows", [0, 5])
def test_every_group_may_be_empty(rows, backend, assert_groups_match_linear):
    assert_groups_match_linear((0, 0), 16, 8, after=rows)


@pytest.mark.gpu
@pytest.mark.parametrize("most", [1, 9, 700])
def test_many_experts(most, kernels, assert_groups_match_linear):
    sizes = [expert * 37 % (most + 1) for expert in range(130)]
    assert_groups_match_linear(sizes, 384, 256, out_dtype=None)


def test_offsets_in_int64_and_as_a_view(backend, make, differentiate):
    x, weight, offsets, upstream = make((7,), (2, 16, 8), offsets=(0, 3, 7))
    view = offsets.long().repeat_interleave(2)[::2]
    assert_same_bits(
        differentiate(grouped_linear, x, weight, view, upstream=upstream),
        differentiate(grouped_linear, x, weight, offsets, upstream=upstream),
    )


def test_a_dozen_routings_compile_at_most_twice(device, make, differentiate):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager" if device.type == "cpu" else "inductor")
    compiled = torch.compile(grouped_linear, backend=counter, dynamic=True, fullgraph=True)
    for rows in range(41, 53):
        offsets = (0, rows // 3, rows // 3, rows - 1)
        *inputs, upstream = make((rows,), (3, 16, 24), bias=True, transposed=True, offsets=offsets)
        assert_same_bits(
            differentiate(compiled, *inputs, upstream=upstream),
            differentiate(grouped_linear, *inputs, upstream=upstream),
        )
    assert counter.frame_count <= 2


@pytest.mark.gpu
def test_a_graph_reads_the_offsets_of_each_replay(kernels, make):
    x, weight, offsets, _ = make((200,), (3, 64, 128), offsets=(0, 0, 0, 200))
    grouped_linear(x, weight, offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = grouped_linear(x, weight, offsets)
    for bounds in ((0, 150, 151, 200), (0, 1, 1, 7)):
        offsets.copy_(torch.tensor(bounds))
        graph.replay()
        assert_same_bits(result, grouped_linear(x, weight, offsets))
        torch.testing.assert_close(result, oracle.grouped_linear(x, weight, offsets))


@pytest.mark.gpu
@pytest.mark.sanitize
def test_offsets_beyond_the_rows_are_clamped(kernels, make, differentiate):
    x, weight, offsets, upstream = make((40,), (3, 16, 24), offsets=(-5, 9, 50, 2**30))
    assert_same_bits(
        differentiate(grouped_linear, x, weight, offsets, upstream=upstream),
        differentiate(grouped_linear, x, weight, offsets.clamp(0, 40), upstream=upstream),
    )
