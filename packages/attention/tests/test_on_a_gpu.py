"""What only a GPU shows: graphs, races, huge offsets, and what a call costs."""

import pytest
import torch

from samebits.attention import attention, paged_attention
from samebits.attention.samples import in_pages, offsets
from samebits.core.testing import assert_same_bits

pytestmark = pytest.mark.gpu


def peak_memory(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("packed", [False, True])
def test_a_graph_follows_new_lengths_in_a_wide_table(packed, kernels, run):
    inputs = run.sample((1, 1300))
    whole, cache = attention(**inputs)[0], in_pages(inputs["k"], inputs["v"])
    table = run.indices([-1]).repeat(4, 8192)
    table[:, : cache["block_table"].shape[1]] = cache["block_table"]
    q, lengths = torch.zeros_like(whole[: 300 if packed else 4]), run.indices([0] * 4)
    cu_seqlens = run.indices([0] * 5)
    cache |= {"block_table": table, "kv_lengths": lengths}
    cache |= {"cu_seqlens": cu_seqlens} if packed else {}
    paged_attention(q, **cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = paged_attention(q, **cache)
    for counts, keys in (
        ([1, 1, 1, 1], [1, 513, 1300, 77]),
        ([200, 1, 2, 0], [1200, 5, 1024, 0]),
        ([1, 70, 1, 228], [1300, 70, 512, 900]),
    ):
        counts = counts if packed else [min(count, 1) for count in counts]
        rows = [at for n, end in zip(counts, keys, strict=True) for at in range(end - n, end)]
        q[: len(rows)] = inputs["q"][0, rows]
        lengths.copy_(run.indices(keys)), cu_seqlens.copy_(offsets(counts))
        graph.replay()
        assert_same_bits(result[: len(rows)], whole[rows])
        assert not result[len(rows) :].any()


def test_a_full_gpu_repeats_its_bits_and_matches_a_sequence_alone(each_size, kernels, run):
    """A race shows only when blocks compete."""
    inputs = run.sample((1, 1300), size=each_size)
    upstream = run.upstream(inputs["q"])
    expected = {name: x.repeat(8, 1, 2, 1) for name, x in run.both(inputs, upstream).items()}
    many = {name: x.repeat(8, 1, 2, 1) for name, x in inputs.items()}
    for _ in range(3):
        assert_same_bits(run.both(many, upstream.repeat(8, 1, 2, 1)), expected)


def test_more_sequences_than_a_grids_second_axis(kernels, run):
    inputs = run.sample((7, 2), heads=(2, 2))
    upstream = run.upstream(inputs["q"])
    expected = {n: x.repeat(10_000, 1, 1, 1) for n, x in run.both(inputs, upstream).items()}
    many = {name: x.repeat(10_000, 1, 1, 1).flatten(0, 1) for name, x in inputs.items()}
    many["cu_seqlens"] = offsets([2] * 70_000).to(run.device)
    results = run.both(many, upstream.repeat(10_000, 1, 1, 1).flatten(0, 1))
    assert_same_bits(results, {name: x.flatten(0, 1) for name, x in expected.items()})


def test_offsets_past_2_to_the_31(kernels, run):
    """In a view's strides, and in a pool."""
    inputs = run.sample((2, 70))
    room = inputs["q"].new_empty(2**31 + 2**20)
    far = {
        name: room.as_strided(x.shape, (2**31, *x.stride()[1:]), at * 2**18).copy_(x)
        for at, (name, x) in enumerate(inputs.items())
    }
    expected = run.both(inputs)
    assert_same_bits(run.both(far), expected)
    cache = in_pages(inputs["k"], inputs["v"])
    pool = room.view(-1, 2, *cache["key_pages"].shape[1:])
    first = len(pool) - len(cache["key_pages"])
    pool[first:] = torch.stack([cache["key_pages"], cache["value_pages"]], 1)
    for queries in (1, 70):
        layout = (cache["block_table"] + first, cache["kv_lengths"])
        result = paged_attention(inputs["q"][:, -queries:], *pool.unbind(1), *layout)
        assert_same_bits(result, expected["result"][:, -queries:])
    del room, far, pool
    torch.cuda.empty_cache()


def test_memory_follows_the_tokens(kernels, run):
    """Of one sequence, and of one long sequence among hundreds of short ones."""
    piece = run.sample((4096,))
    inputs = {name: torch.cat([x] * 8) for name, x in piece.items()}

    def peak(inputs, lengths):
        inputs = inputs | {"cu_seqlens": offsets(lengths).to(run.device)}
        return peak_memory(lambda: run.both(inputs, inputs["q"]))

    small = peak(piece, [4096])
    assert peak(inputs, [32768]) <= 9 * small
    assert peak(inputs, [32768 - 4000, *[8] * 500]) <= 24 * small


def test_decode_with_a_wide_table_needs_little_memory(kernels, run):
    inputs = run.sample((1, 512), 100, heads=(32, 8))
    cache = in_pages(inputs["k"], inputs["v"])
    table = run.indices([0]).repeat(512, 8192)
    cache |= {"block_table": table, "kv_lengths": cache["kv_lengths"].repeat(512)}
    assert peak_memory(lambda: paged_attention(inputs["q"][0], **cache)) <= 2**28
