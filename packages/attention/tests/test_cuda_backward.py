"""What CUDA's backward does its own way: chunks of steps, and CTAs that take turns to add."""

import math

import pytest
import torch

from samebits.attention.samples import offsets
from samebits.core import fast_path, use_backend
from samebits.core.testing import assert_same_bits, integers

pytestmark = pytest.mark.gpu

LENGTH, HEADS = 700, (14, 2)


@pytest.fixture(autouse=True)
def on_cuda(configure):
    """With small chunks, several of which end among a block's heads."""
    configure("CHUNK_STEPS", 10)
    with use_backend("cuda"):
        yield


@pytest.fixture
def configure(monkeypatch):
    def configure(name, value):
        monkeypatch.setattr(f"samebits.attention.cuda.backward.{name}", value)
        fast_path.forget()

    return configure


def test_several_chunks_are_accurate(each_size, options, run):
    run.assert_as_accurate_as_sdpa(run.sample((1, LENGTH), size=each_size, heads=HEADS, **options))


def test_a_window_that_spans_several_blocks_and_chunks(each_size, run):
    inputs = run.sample((1, LENGTH), 1500, size=each_size, heads=HEADS, window=333)
    run.assert_as_accurate_as_sdpa(inputs)


def test_a_cap_in_float16(each_size, run):
    inputs = run.sample((1, LENGTH), size=each_size, dtype=torch.float16, softcap=3.0)
    run.assert_as_accurate_as_sdpa(inputs)


def test_no_bit_depends_on_the_number_of_ctas(each_size, options, configure, run):
    """One CTA runs the items in order. Of 1000, most aren't resident while the first ones wait."""
    lengths = [LENGTH, 0, 3, 200]
    inputs = run.sample((sum(lengths),), size=each_size, heads=HEADS, **options)
    inputs["cu_seqlens"] = offsets(lengths).to(run.device)
    upstream = run.upstream(inputs["q"])
    expected = run.both(inputs, upstream)
    for ctas in (1, 7, 1000):
        configure("multiprocessors", lambda _, ctas=ctas: ctas)
        assert_same_bits(run.both(inputs, upstream), expected)


@pytest.mark.sanitize
def test_other_chunks_change_only_the_rounding_of_dk_and_dv(each_size, configure, run):
    """The control: the order of the sums does show."""
    inputs = run.sample((1, 300), size=each_size, heads=(4, 1), dtype=torch.float16)
    configure("CHUNK_STEPS", 128)
    usual = run.both(inputs)
    configure("CHUNK_STEPS", 3)
    other = run.both(inputs)
    assert_same_bits(other["q"], usual["q"])
    assert not all(torch.equal(other[name], usual[name]) for name in "kv")
    torch.testing.assert_close(other, usual)


def test_calls_on_several_streams_share_the_gpu(run):
    inputs = run.sample((1, LENGTH), heads=HEADS)
    upstream = run.upstream(inputs["q"])
    expected, results = run.both(inputs, upstream), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(4)] * 3:
        with torch.cuda.stream(stream):
            results.append(run.both(inputs, upstream))
    torch.cuda.synchronize()
    assert_same_bits(results, [expected] * len(results))


def test_a_graph_follows_new_offsets(run):
    inputs = run.sample((LENGTH,), heads=HEADS, cu_seqlens=offsets([100, 600]))
    upstream = run.upstream(inputs["q"])
    run.both(inputs, upstream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run.both(inputs, upstream)
    for lengths in ([650, 50], [0, 333]):
        inputs["cu_seqlens"].copy_(offsets(lengths))
        graph.replay()
        assert_same_bits(results, run.both(inputs, upstream))


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", range(3))
def test_overlapping_sequences_finish_and_spare_the_others(seed, configure, run):
    """They share counters, which must leave none of them waiting."""
    configure("CHUNK_STEPS", 3)
    inputs, good = run.sample((500,), heads=(2, 1)), 150
    upstream = run.upstream(inputs["q"])
    alone = run.both({name: x[None, :good] for name, x in inputs.items()}, upstream[None, :good])
    for at, name in enumerate(["cu_seqlens", "cu_seqlens_k"]):
        bad = integers((6,), 2 * seed + at, high=450) + good
        inputs[name] = run.indices([0, good, *bad.tolist(), 2**31 - 1])
    results = run.both(inputs, upstream)
    assert_same_bits({name: x[None, :good] for name, x in results.items()}, alone)


@pytest.mark.parametrize("bad", [-5, 10**6])
@pytest.mark.parametrize("at", range(1, 7))
def test_an_offset_outside_the_tensor_spoils_only_its_two_sequences(at, bad, run):
    inputs = run.sample((7 * 40,), cu_seqlens=offsets([40] * 7))
    expected = run.both(inputs)
    del expected["result"]
    for grad in expected.values():
        grad[40 * (at - 1) : 40 * (at + 1)] = 0
    inputs["cu_seqlens"][at] = bad
    results = run.both(inputs)
    assert_same_bits({name: results[name] for name in expected}, expected)


def test_rows_that_see_nothing_or_are_never_seen_reach_no_gradient(each_size, run):
    for queries, keys, names, unused in ((100, 400, "kv", 226), (400, 100, "q", 300)):
        inputs = run.sample((1, queries), keys, size=each_size, window=75)
        expected = run.both(inputs)
        for name in names:
            inputs[name][:, :unused] = math.nan
        assert_same_bits(run.both(inputs), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_bad_token_reaches_only_the_dq_of_queries_that_see_it(
    name, dtype, each_size, causal_options, run
):
    inputs = run.sample((1, 300), size=each_size, dtype=dtype, **causal_options)
    expected, token = run.both(inputs)["q"], 150
    distance = torch.arange(300, device=run.device) - token
    sees = (distance >= 0) & (distance < inputs.get("window", 300))
    for value in (math.nan, math.inf, -math.inf, torch.finfo(dtype).max):
        inputs[name][:, token, :, 41] = value
        grad = run.both(inputs)["q"]
        assert_same_bits(grad[:, ~sees], expected[:, ~sees], label=str(value))
        assert math.isfinite(value) or not grad[:, sees].isfinite().any()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 8), (1, 200, 1)], ids=str)
def test_an_expanded_upstream(shape, run):
    inputs = run.sample((2, 200))
    upstream = run.upstream(inputs["q"].new_empty(*shape, 128)).expand_as(inputs["q"])
    assert_same_bits(run.both(inputs, upstream), run.both(inputs, upstream.contiguous()))
