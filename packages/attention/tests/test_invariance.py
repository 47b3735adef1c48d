"""A query's result depends on its own keys alone, and a sequence's gradients on its own tokens."""

import math
from itertools import pairwise

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from samebits.attention import attention
from samebits.attention.samples import offsets
from samebits.core.testing import assert_same_bits


def cut(inputs, queries, keys):
    return inputs | {"q": inputs["q"][queries], "k": inputs["k"][keys], "v": inputs["v"][keys]}


def assert_each_matches_itself_alone(run, inputs, layout, places):
    """`places` index each sequence's queries and keys. All other rows are NaN, and give zeros."""
    upstream = run.upstream(inputs["q"])
    clean = {name: inputs[name] for name in "qkv"} | {"result": upstream}
    dirty = {name: torch.full_like(x, math.nan) for name, x in clean.items()}
    expected = {name: torch.zeros_like(x) for name, x in clean.items()}
    for queries, keys in places:
        alone = run.both(cut(inputs, (None, *queries), (None, *keys)), upstream[queries][None])
        for name, x in clean.items():
            rows = keys if name in ("k", "v") else queries
            dirty[name][rows], expected[name][rows] = x[rows], alone[name][0]
    upstream = dirty.pop("result")
    results = run.both(inputs | dirty | layout, upstream)
    assert results.pop("sinks", upstream.new_zeros(())).isfinite().all()
    assert_same_bits(results, expected)


def packed_places(query_offsets, key_offsets):
    bounds = zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True)
    return [((slice(*queries),), (slice(*keys),)) for queries, keys in bounds]


def test_packing(each_size, options, backend, run):
    cu_seqlens = offsets([1, run.length, 0, 65, 3], first=2).to(run.device)
    inputs = run.sample((run.length + 80,), size=each_size, **options)
    places = packed_places(cu_seqlens, cu_seqlens)
    assert_each_matches_itself_alone(run, inputs, {"cu_seqlens": cu_seqlens}, places)


@pytest.mark.interpreted
@pytest.mark.sanitize
def test_packing_with_other_numbers_of_keys(options, backend, run):
    queries, keys = offsets([1, 70, 0, 4, 9], 1), offsets([129, 75, 20, 0, 3], 5)
    layout = {"cu_seqlens": queries.to(run.device), "cu_seqlens_k": keys.to(run.device)}
    inputs = run.sample((90,), 240, **options)
    assert_each_matches_itself_alone(run, inputs, layout, packed_places(queries, keys))


def test_a_packed_batch_of_one_with_int64_offsets(backend, run):
    inputs = run.sample((50,), cu_seqlens=offsets([20, 30]))
    batched = cut(inputs, None, None) | {"cu_seqlens": inputs["cu_seqlens"].long()}
    expected = {name: x[None] for name, x in run.both(inputs).items()}
    assert_same_bits(run.both(batched), expected)


def test_left_and_right_padding(options, backend, run):
    ranges = [[37, run.length], [0, 70], [9, 9], [run.length - 2, run.length - 1]]
    layout = {"key_range": run.indices(ranges)}
    if not options.get("causal", True):
        layout["query_range"] = layout["key_range"]
    places = [((b, slice(*x)),) * 2 for b, x in enumerate(ranges)]
    inputs = run.sample((4, run.length), **options)
    assert_each_matches_itself_alone(run, inputs, layout, places)


def test_padded_keys_of_a_cross_attention(backend, run):
    ranges = [[5, 70], [0, 33]]
    places = [((b, slice(None)), (b, slice(*x))) for b, x in enumerate(ranges)]
    inputs = run.sample((2, 40), 70, causal=False)
    assert_each_matches_itself_alone(run, inputs, {"key_range": run.indices(ranges)}, places)


@pytest.mark.interpreted
@pytest.mark.sanitize
@pytest.mark.parametrize("queries", [1, 20])
def test_a_left_padded_cache(queries, causal_options, backend, run):
    starts = [0, 67, 130]
    places = [
        ((b, slice(max(start - 140 + queries, 0), None)), (b, slice(start, None)))
        for b, start in enumerate(starts)
    ]
    layout = {"key_range": run.indices([[start, 140] for start in starts])}
    inputs = run.sample((3, queries), 140, **causal_options)
    assert_each_matches_itself_alone(run, inputs, layout, places)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_static_cache(queries, backend, run):
    ranges = [[0, 90], [33, 90]]
    places = [((b, slice(None)), (b, slice(*x))) for b, x in enumerate(ranges)]
    layout = {"key_range": run.indices(ranges), "query_range": run.indices([[0, queries]] * 2)}
    assert_each_matches_itself_alone(run, run.sample((2, queries), 700), layout, places)


def test_heads_in_shards(backend, run):
    """As tensor parallelism cuts them."""
    inputs = run.sample((1, run.length // 2), heads=(4, 2), window=75, sinks=True, softcap=3.0)
    upstream = run.upstream(inputs["q"])
    whole = run.both(inputs, upstream)
    heads = {"q": slice(2, 4), "result": slice(2, 4), "k": slice(1, 2), "v": slice(1, 2)}
    shard = {name: inputs[name][:, :, heads[name]] for name in "qkv"}
    results = run.both(inputs | shard | {"sinks": inputs["sinks"][2:]}, upstream[:, :, 2:])
    expected = {name: whole[name][:, :, at] for name, at in heads.items()}
    assert_same_bits(results, expected | {"sinks": whole["sinks"][2:]})


@pytest.mark.parametrize("queries", [1, 70])
def test_keys_that_are_expanded_over_heads_and_the_batch(queries, backend, run):
    inputs = run.sample((2, queries), run.length, heads=(4, 1))
    shared = {name: inputs[name][:1].expand(2, -1, 4, -1) for name in "kv"}
    copies = {name: x.contiguous() for name, x in shared.items()}
    results = run.both(inputs | shared)
    assert_same_bits(results, run.both(inputs | copies))
    assert_same_bits(results["result"][0], attention(**inputs)[0])


@pytest.mark.parametrize("queries", [1, 70])
def test_views_of_a_joined_projection_and_of_heads_first(queries, backend, run):
    inputs = run.sample((2, 70))
    joined = torch.cat(list(inputs.values()), 2).split([x.shape[2] for x in inputs.values()], 2)
    heads_first = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs.values()]
    last = (slice(None), slice(-queries, None))
    expected = run.both(inputs | {"q": inputs["q"][last].contiguous()})
    for views in (joined, heads_first):
        assert_same_bits(run.both(cut(dict(zip("qkv", views, strict=True)), last, ...)), expected)


def in_chunks(function, inputs, ends):
    """Each chunk's queries against the keys so far, as with a cache."""
    everyone = slice(None)
    chunks = (cut(inputs, (everyone, slice(a, b)), (everyone, slice(b))) for a, b in pairwise(ends))
    return torch.cat([function(**chunk) for chunk in chunks], 1)


def chunk_ends(length):
    ends = {0, 1, 2, 7, 63, 64, 65, 128, 129, 300, 511, 512, 513, 516, 1023, 1025, 2048, 2049}
    return sorted(end for end in ends | {length - 1, length} if end <= length)


@pytest.mark.interpreted
def test_chunked_prefill_and_decode(each_size, causal_options, backend, run):
    inputs = run.sample((1, run.length), size=each_size, **causal_options)
    chunked = in_chunks(attention, inputs, chunk_ends(run.length))
    assert_same_bits(chunked, run.both(inputs)["result"])


def test_decode_in_float16(each_size, backend, run):
    inputs = run.sample((1, 40), 1100, size=each_size, dtype=torch.float16)
    assert_same_bits(attention(**inputs | {"q": inputs["q"][:, -1:]}), attention(**inputs)[:, -1:])


@pytest.mark.interpreted
def test_a_query_alone_without_a_mask(backend, run):
    inputs = run.sample((1, 70), 1100, causal=False)
    assert_same_bits(attention(**inputs | {"q": inputs["q"][:, 5:6]}), attention(**inputs)[:, 5:6])


@pytest.mark.interpreted
@pytest.mark.parametrize("queries", [1, 70])
def test_a_sliding_cache_that_has_dropped_keys(queries, backend, run):
    inputs = run.sample((1, queries), 1100, heads=(16, 2), window=200)
    dropped = 1100 - queries - 199
    kept = cut(inputs, ..., (slice(None), slice(dropped, None)))
    expected = attention(**inputs)
    assert_same_bits(attention(**kept, dropped_keys=run.indices([dropped])), expected)
    # And in a batch, left-padded beside a sequence that has dropped none.
    batch = {name: torch.cat([x, x]) for name, x in inputs.items() if name in ("q", "k", "v")}
    layout = {
        "key_range": run.indices([[dropped, 1100], [0, 1100]]),
        "dropped_keys": run.indices([dropped, 0]),
    }
    assert_same_bits(attention(**inputs | batch | layout), torch.cat([expected, expected]))


def test_the_controls_differ(run):
    """SDPA's bits change with chunks, padding and dropped keys, as ours do if they aren't told."""
    inputs = run.sample((1, 1300), heads=(8, 2))
    whole = run.sdpa(**inputs)
    assert not in_chunks(run.sdpa, inputs, chunk_ends(1300)).equal(whole)
    padded = {name: torch.cat([x[:, :37], x], 1) for name, x in inputs.items()}
    mask = torch.ones(1337, 1337, dtype=torch.bool, device=run.device).tril()
    mask[37:, :37] = False
    assert not run.sdpa(**padded, attn_mask=mask)[:, 37:].equal(whole)
    inputs = run.sample((1, 300), 1100, heads=(16, 2), window=200)
    kept = cut(inputs, ..., (slice(None), slice(601, None)))
    for function in (run.sdpa, attention):
        assert not function(**kept).equal(function(**inputs))


@pytest.mark.interpreted
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("queries", [4, 100])
def test_a_later_token_that_overflows(dtype, queries, backend, run):
    inputs = run.sample((1, queries), min(run.length, 600), dtype=dtype)
    expected, later = attention(**inputs), queries * 3 // 4
    for value in (math.nan, math.inf, torch.finfo(dtype).max):
        spoiled = {name: x.clone() for name, x in inputs.items()}
        spoiled["v"][:, -later:] = value
        result = attention(**inputs | {"v": spoiled["v"]})
        assert_same_bits(result[:, :-later], expected[:, :-later], label=f"v of {value}")
        assert math.isfinite(value) or result[:, -later:].isnan().all()
        spoiled["q"][:, -later:], spoiled["k"][:, -later:] = value, value
        assert_same_bits(attention(**spoiled)[:, :-later], expected[:, :-later], label=str(value))


@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
def test_keys_before_the_window_have_no_effect(queries, value, backend, run):
    inputs = run.sample((1, queries), 700, window=75)
    expected, unseen = attention(**inputs), 700 - queries - 74
    for name in "kv":
        inputs[name][:, : unseen + queries // 2] = value  # the first half of the queries see some
    assert_same_bits(attention(**inputs)[:, queries // 2 :], expected[:, queries // 2 :])


def test_a_neighbour_that_overflows(backend, run):
    inputs = run.sample((130,), cu_seqlens=offsets([30, 70, 30]))
    upstream = run.upstream(inputs["q"])
    expected = {name: x[30:100] for name, x in run.both(inputs, upstream).items()}
    for x in (*(inputs[name] for name in "qkv"), upstream):
        x[:30], x[100:] = math.inf, math.nan
    assert_same_bits({n: x[30:100] for n, x in run.both(inputs, upstream).items()}, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, backend, run):
    inputs = run.sample((1, 40))
    leaves = [x.detach().requires_grad_() for x in inputs.values()]
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        result = checkpoint(attention, *leaves, use_reentrant=reentrant)
    result.backward(run.upstream(result))
    assert_same_bits([result, *(x.grad for x in leaves)], list(run.both(inputs).values()))


def test_saved_tensors_that_come_back_in_other_strides(backend, run):
    inputs = run.sample((1, 40))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        results = run.both(inputs)
    assert_same_bits(results, run.both(inputs))


def test_autocast_rounds_every_input_first(backend, run):
    inputs = run.sample((1, 40), dtype=torch.float32, window=75, sinks=True, softcap=3.0)
    narrow = inputs | {name: inputs[name].bfloat16() for name in ("q", "k", "v", "sinks")}
    with torch.autocast(run.device.type, torch.bfloat16):
        result = attention(**inputs | {"v": narrow["v"]})
    assert_same_bits(result, attention(**narrow))
