"""What CUDA's forward does its own way: the schedule, split decodes and their workspace."""

import math
from functools import cache

import pytest
import torch

from samebits.attention import attention, paged_attention
from samebits.attention.samples import in_pages, offsets, sample
from samebits.core import fast_path, use_backend
from samebits.core.testing import assert_same_bits, fingerprint, integers

pytestmark = pytest.mark.gpu

LENGTH = 6600
SETTINGS = "samebits.attention.cuda.forward"


@pytest.fixture(autouse=True)
def on_cuda():
    with use_backend("cuda"):
        yield


@cache
def long_sample(size):
    return sample((1, LENGTH), heads=(8, 2), size=size, sinks=True)


@pytest.fixture(params=["causal", "window, sinks and cap"])
def long_sequence(request, each_size, device):
    inputs = {name: x.to(device) for name, x in long_sample(each_size).items()}
    if request.param == "causal":
        return {name: inputs[name] for name in "qkv"}
    return inputs | {"window": 2500, "softcap": 3.0}  # over several segments


def steps_of(inputs, counts, ends):
    """A paged call of pieces of one sequence, and the rows of that sequence which it computes."""
    rows = [row for n, end in zip(counts, ends, strict=True) for row in range(end - n, end)]
    pages = in_pages(inputs["k"], inputs["v"])
    options = {name: x for name, x in inputs.items() if name not in "qkv"}
    return rows, options | pages | {
        "q": inputs["q"][0, rows],
        "block_table": pages["block_table"].expand(len(ends), -1),
        "kv_lengths": pages["kv_lengths"].new_tensor(ends),
        "cu_seqlens": offsets(counts).to(inputs["q"].device),
    }


@pytest.mark.parametrize(
    ("sms", "workspace"),
    [(1, 2**25), (5, 2**25), (132, 2**25), (132, 2**18), (132, 2**10), (500, 2**25)],
)
def test_no_bit_follows_the_grid_or_what_is_split(sms, workspace, long_sequence, monkeypatch):
    whole = attention(**long_sequence)[0]
    counts = [1, 0, 3, 17, 1, 32, 33, 1, 300] * 9  # more than the scheduler plans at once
    ends = (300 + integers((len(counts),), 0, high=LENGTH - 300)).tolist()
    rows, call = steps_of(long_sequence, counts, ends)
    monkeypatch.setattr(f"{SETTINGS}.multiprocessors", lambda _: sms)
    monkeypatch.setattr(f"{SETTINGS}._MOST_PARTIAL_BYTES", workspace)
    fast_path.forget()
    assert_same_bits(paged_attention(**call), whole[rows])


@pytest.mark.parametrize("cluster", [1, 2, 8])
@pytest.mark.parametrize("counts", [[1, 1, 1, 1, 1], [0, 0, 7, 0, 0, 1, 0, 0], [5, 5, 5]], ids=str)
def test_no_bit_follows_the_decode_kernels_cluster(cluster, counts, long_sequence, monkeypatch):
    ends = [4097, 9, LENGTH, 2048, 2050, 3000, 0, 0][: len(counts)]
    rows, call = steps_of(long_sequence, counts, ends)
    if min(counts) > 1:  # packed, these would go to the prefill kernel
        call |= {"q": call["q"].unflatten(0, (len(counts), -1)), "cu_seqlens": None}
    whole = attention(**long_sequence)[0]
    monkeypatch.setattr(f"{SETTINGS}._cluster_size", lambda *_: cluster)
    assert_same_bits(paged_attention(**call).flatten(end_dim=-3), whole[rows])


@pytest.mark.parametrize("heads", [(71, 1), (130, 1), (96, 2), (5, 5)], ids=str)
@pytest.mark.parametrize("queries", [1, 9, 200])
def test_heads_that_fill_a_tile_unevenly(heads, queries, run):
    inputs = run.sample((1, queries), 1200, heads=heads, size=64, sinks=True)
    group = heads[0] // heads[1]
    apart = inputs | {name: inputs[name].repeat_interleave(group, 2) for name in "kv"}
    assert_same_bits(attention(**inputs), attention(**apart))


@pytest.mark.parametrize("queries", [2, 20], ids=["decode kernel", "split"])
def test_a_fold_of_many_segments(queries, each_size, run):
    inputs = run.sample((1, 200), 7000, heads=(4, 1), size=each_size, sinks=True)
    rising = torch.linspace(0.5, 2, 70_000, device=run.device)[:, None, None]
    inputs |= {name: inputs[name].repeat(1, 10, 1, 1).mul_(rising) for name in "kv"}
    last = attention(**inputs | {"q": inputs["q"][:, -queries:]})
    assert_same_bits(last, attention(**inputs)[:, -queries:])


@pytest.mark.sanitize
@pytest.mark.parametrize("queries", [8, 20], ids=["decode kernel", "split"])
@pytest.mark.parametrize("fault", ["value", "page"])
def test_a_step_over_segments_gives_nan_only_to_the_queries_that_see_a_fault(
    queries, fault, each_size, run
):
    inputs = run.sample((1, queries), 2069, heads=(2, 1), size=each_size)
    call = {"q": inputs["q"]} | in_pages(inputs["k"], inputs["v"])
    clean = paged_attention(**call)[0]
    if fault == "value":  # in the first key of the last page, which five queries see
        call["value_pages"][call["block_table"][0, 129], 0, 0, 5] = math.inf
    else:
        call["block_table"][0, 129] = -1
    result = paged_attention(**call)[0]
    assert_same_bits(result[:-5], clean[:-5])
    assert result[-5:].isnan().all()
    assert clean.isfinite().all()


FOLDED = {64: "bb455cf8ba7814d2", 128: "937d2702d03e8989", 256: "0ff1374f485e5708"}


def test_the_folds_bits_are_pinned(each_size, run):
    """The golden cases are shorter than a segment."""
    inputs = run.sample((1, 30), 2200, heads=(2, 1), size=each_size, sinks=True)
    assert fingerprint(attention(**inputs))[:16] == FOLDED[each_size]
