"""A paged cache gives the bits of training, and bad indices spoil only their own sequence."""

import math

import pytest
import torch

from samebits.attention import attention, paged_attention
from samebits.attention.samples import in_pages, offsets
from samebits.core.testing import assert_same_bits


def step(run, counts, page_size=16, seed=0, prefill=0, **options):
    """A packed call for these (queries, keys), and each sequence's result from `attention`.

    That has at least `prefill` queries, where there are keys for them.
    """
    q, k, v, expected = [], [], [], []
    shared = run.sample((1, 1), **options)
    for at, (queries, keys) in enumerate(counts):
        rows = max(queries, min(prefill, keys))
        one = run.sample((1, rows), keys, seed=10 * at, **options)
        expected.append(attention(**shared | {n: one[n] for n in "qkv"})[0, rows - queries :])
        q.append(one["q"][0, rows - queries :]), k.append(one["k"][0]), v.append(one["v"][0])
    inputs = {name: x for name, x in shared.items() if name not in ("k", "v")}
    inputs |= {"q": torch.cat(q), "cu_seqlens": offsets([n for n, _ in counts]).to(run.device)}
    return inputs | in_pages(k, v, page_size, seed), torch.cat(expected)


def without_offsets(inputs):
    return {name: x for name, x in inputs.items() if name != "cu_seqlens"}


@pytest.mark.interpreted
def test_decode_beside_prefill(each_size, options, backend, run):
    """With a cached prefix, a cold prompt, a padded step, and a sequence that waits."""
    long = run.length
    counts = [(1, 129), (long // 2, long), (1, 1), (1, 0), (0, 40), (3, 600), (33, 33), (1, 513)]
    inputs, expected = step(run, counts, prefill=long // 8, size=each_size, **options)
    assert_same_bits(paged_attention(**inputs, validate=True), expected)


@pytest.mark.parametrize(("page_size", "seed"), [(16, 1), (48, 0), (256, 0), (528, 0)])
def test_any_page_size_and_order(page_size, seed, backend, run):
    inputs, expected = step(run, [(1, 1100), (70, 150), (2, 16)], page_size, seed)
    assert_same_bits(paged_attention(**inputs), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("queries", [1, 3, 40])
def test_steps_of_one_size_without_offsets(queries, causal_options, backend, run):
    counts = [(queries, keys) for keys in (600, 0, 64, 2)]
    inputs, expected = step(run, counts, **causal_options)
    shape = (4, *expected.shape[1:]) if queries == 1 else (4, queries, *expected.shape[1:])
    inputs = without_offsets(inputs) | {"q": inputs["q"].view(shape)}
    assert_same_bits(paged_attention(**inputs), expected.view(shape))


@pytest.mark.sanitize
def test_rows_past_the_last_offset_are_zeros(backend, run):
    inputs, expected = step(run, [(1, 70), (20, 30), (0, 0), (0, 0)])
    padding = expected.new_full((150, *expected.shape[1:]), math.nan)
    q = torch.cat([inputs["q"], padding])
    result = paged_attention(**inputs | {"q": q}, out=torch.full_like(q, math.nan))
    assert_same_bits(result, torch.cat([expected, torch.zeros_like(padding)]))


POOLS = {
    "keys and values in one page": lambda k, v: torch.stack([k, v], 1).unbind(1),
    "keys and values in one row": lambda k, v: torch.cat([k, v], 3).chunk(2, 3),
    "heads first": lambda k, v: [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)],
    "unlike strides": lambda k, v: (k, torch.cat([v, v], 2)[:, :, : v.shape[2]]),
}


@pytest.mark.parametrize("layout", list(POOLS))
def test_a_strided_pool(layout, backend, run):
    inputs, expected = step(run, [(1, 200), (40, 90)], heads=(8, 2))
    k, v = POOLS[layout](inputs["key_pages"], inputs["value_pages"])
    assert_same_bits(paged_attention(**inputs | {"key_pages": k, "value_pages": v}), expected)


def test_int64_and_strided_indices(backend, run):
    inputs, expected = step(run, [(1, 200), (40, 90)])
    for name in ("block_table", "kv_lengths", "cu_seqlens"):
        inputs[name] = inputs[name].long().repeat_interleave(2, 0)[::2]
    assert_same_bits(paged_attention(**inputs), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("gone", [-1, 2**31 - 1, 0])
def test_pages_before_the_window_may_be_gone(gone, backend, run):
    counts = [(1, 1100), (100, 700), (1, 74 + 33)]
    inputs, expected = step(run, counts, window=75)
    for table, (queries, keys) in zip(inputs["block_table"], counts, strict=True):
        freed = table[: (keys - queries - 74) // 16]
        inputs["key_pages"][freed], inputs["value_pages"][freed] = math.nan, math.nan
        freed.fill_(gone)
    assert_same_bits(paged_attention(**inputs, validate=True), expected)


@pytest.mark.interpreted
@pytest.mark.sanitize
@pytest.mark.parametrize("page", [-1, "just past the pool", 2**31 - 1])
def test_a_bad_page_gives_nan_to_the_queries_that_see_it(page, backend, run):
    inputs, expected = step(run, [(1, 600), (40, 90), (1, 70), (4, 66)])
    page = len(inputs["key_pages"]) if isinstance(page, str) else page
    inputs["block_table"][[0, 1, 3], [2, 4, 4]] = page
    expected[0], expected[1 + 14 : 41], expected[-2:] = math.nan, math.nan, math.nan
    assert_same_bits(paged_attention(**inputs), expected)
    with pytest.raises(ValueError, match=rf"block_table must .* got {page} at \[0, 2\]"):
        paged_attention(**inputs, validate=True)


def test_an_int64_page_is_not_cut_to_32_bits(backend, run):
    inputs, expected = step(run, [(1, 70), (40, 90), (1, 70)])
    inputs = {n: x if x.is_floating_point() else x.long() for n, x in inputs.items()}
    inputs["block_table"][:2, 0] += 2**32
    expected[:41] = math.nan
    assert_same_bits(paged_attention(**inputs), expected)


@pytest.mark.sanitize
def test_an_empty_pool_or_table(backend, run):
    inputs, expected = step(run, [(1, 70), (40, 90)])
    no_pool = {name: inputs[name][:0] for name in ("key_pages", "value_pages")}
    assert paged_attention(**inputs | no_pool).isnan().all()
    no_table = {"block_table": inputs["block_table"][:, :0]}
    assert_same_bits(paged_attention(**inputs | no_table), torch.zeros_like(expected))


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [-5, 2**31 - 1])
def test_a_bad_length_spoils_only_its_sequence(length, backend, run):
    inputs, expected = step(run, [(1, 70), (20, 90), (1, 30), (5, 70)])
    inputs["kv_lengths"][1:3] = length
    result = paged_attention(**inputs)
    assert_same_bits((result[:1], result[22:]), (expected[:1], expected[22:]))
    with pytest.raises(ValueError, match=f"kv_lengths must .* got {length} for sequence 1"):
        paged_attention(**inputs, validate=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("paged", [True, False])
def test_bad_offsets_write_nothing_outside_the_result(paged, backend, run, unchecked):
    inputs, _ = step(run, [(20, 20), (1, 1), (40, 40), (9, 9)])
    if not paged:
        inputs = run.sample((70,), cu_seqlens=inputs["cu_seqlens"])
    function = paged_attention if paged else attention
    expected = function(**inputs)
    inputs["cu_seqlens"][[0, -1]] = run.indices([-(2**31), 2**31 - 1])
    memory = expected.new_full((3, *expected.shape), math.nan)
    assert_same_bits(function(**inputs, out=memory[1])[20:61], expected[20:61])
    for scrambled in ([0, 2**31 - 1, 21, 61, 70], [70, 61, 21, 20, 0], [0, 70, 0, 70, 0]):
        inputs["cu_seqlens"] = run.indices(scrambled)
        function(**inputs, out=memory[1])
        if not paged:
            run.both(inputs)
        with pytest.raises(ValueError, match="cu_seqlens must never decrease"):
            function(**inputs, validate=True)
    assert memory[::2].isnan().all()


@pytest.mark.sanitize
@pytest.mark.parametrize("bad", [[-7, 30], [30, 10], [5, 2**31 - 1]], ids=str)
def test_a_bad_range_spoils_only_its_sequence(bad, backend, run):
    inputs = run.sample((3, 40), key_range=run.indices([[3, 40], [0, 40], [0, 33]]))
    expected = {name: x[::2] for name, x in run.both(inputs).items()}
    inputs["key_range"][1] = run.indices(bad)
    assert_same_bits({name: x[::2] for name, x in run.both(inputs).items()}, expected)
    with pytest.raises(ValueError, match=f"key_range must .* got {bad[0]} to {bad[1]} for seq"):
        attention(**inputs, validate=True)


def assert_5000_positions_decode_as_trained(run, inputs, batches):
    trained = run.both(inputs)["result"][0]
    cache = in_pages(inputs["k"], inputs["v"])
    q, table, lengths = inputs["q"][0], cache["block_table"], run.indices(range(1, 5001))
    for batch in batches:
        steps = [
            cache | {"q": q, "block_table": table.expand(len(q), -1), "kv_lengths": lengths}
            for q, lengths in zip(q.split(batch), lengths.split(batch), strict=True)
        ]
        decoded = torch.cat([paged_attention(**each) for each in steps])
        assert_same_bits(decoded, trained, label=f"{batch} at a time")

    k, v = inputs["k"], inputs["v"]
    ends = range(100, 5001, 100)
    control = [run.sdpa(q=q[None, n - 1 : n], k=k[:, :n], v=v[:, :n]) for n in ends]
    assert not torch.cat(control, 1).equal(run.sdpa(**inputs)[:, 99::100])


@pytest.mark.gpu
def test_every_position_of_5000_decodes_as_trained(each_size, kernels, run):
    inputs = run.sample((1, 5000), size=each_size)
    assert_5000_positions_decode_as_trained(run, inputs, [5000, 50, 1])


def test_every_position_of_5000_decodes_as_trained_on_a_cpu(run):
    run.device = torch.device("cpu")
    assert_5000_positions_decode_as_trained(run, run.sample((1, 5000), size=16), [50])


@pytest.mark.sanitize
@pytest.mark.parametrize("offset", [-7, 2**31 - 1])
def test_an_offset_outside_the_tensor_spoils_only_its_two_sequences(offset, run, unchecked):
    """On a CPU with gradients, and on CUDA without. test_triton.py has Triton's."""
    paged, _ = step(run, [(150, 150), (20, 90), (1, 30), (150, 170), (1, 600)])
    packed = run.sample((322,), cu_seqlens=paged["cu_seqlens"])

    def others():
        results = [paged_attention(**paged), attention(**packed)]
        results += run.both(packed).values() if run.device.type == "cpu" else []
        return [torch.cat([x[:150], x[171:]]) for x in results]

    expected = others()
    paged["cu_seqlens"][2] = offset
    assert_same_bits(others(), expected)
