"""What the Triton backend alone has: its head sizes, its tiles, and decode's workspace."""

import math

import pytest
import torch

from samebits.attention import attention, paged_attention
from samebits.attention.samples import in_pages, offsets
from samebits.attention.triton import launch, tiles
from samebits.attention.triton.rows import pages_argument
from samebits.core import BackendError, use_backend
from samebits.core.testing import assert_same_bits
from samebits.core.testing.offline import compiling_only
from samebits.core.triton import Kernel, disguised

on_a_gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def triton_backend():
    with use_backend("triton"):
        yield


def check_values_and_decode(run, size):
    on_cpu = run.device.type == "cpu"
    inputs = run.sample((1, 20 if on_cpu else 700), size=size, heads=(1, 1) if on_cpu else (40, 2))
    run.assert_as_accurate_as_sdpa(inputs)
    decoded = attention(**inputs | {"q": inputs["q"][:, -2:]})
    assert_same_bits(decoded, attention(**inputs)[:, -2:])


@pytest.mark.parametrize(
    "size", [8, 136, *(pytest.param(n, marks=on_a_gpu) for n in (40, 96, 248))]
)
def test_head_sizes_that_fill_no_tile(size, run):
    check_values_and_decode(run, size)


@pytest.mark.parametrize("size", [pytest.param(128, marks=on_a_gpu), 64])
def test_the_tiles_of_other_gpus(size, run, monkeypatch):
    monkeypatch.setattr(tiles, "capability", lambda _: 8)
    check_values_and_decode(run, size)


@on_a_gpu  # the interpreter is off there
@pytest.mark.parametrize("size", [128, 256])
def test_the_tiles_of_other_gpus_fit_adas_shared_memory(size, monkeypatch):
    monkeypatch.setattr(tiles, "capability", lambda _: 8)
    x = torch.zeros(1, 64, 1, size, dtype=torch.bfloat16, requires_grad=True)
    with compiling_only(89) as variants:
        attention(x, x, x).sum().backward()
        attention(x[:, :1], x, x)
    assert len(set(variants.values())) == 5
    assert max(variant.metadata.shared for variant in variants) <= 99 * 1024


@pytest.mark.parametrize("channel", [0, 135])
def test_a_bad_value_in_either_half_of_a_wide_head_takes_both(channel, run):
    inputs = run.sample((1, 20), size=136, heads=(1, 1))
    clean = attention(**inputs)
    inputs["v"][0, 12, 0, channel] = math.inf
    result = attention(**inputs)
    assert_same_bits(result[:, :12], clean[:, :12])
    assert result[:, 12:].isnan().all()


@pytest.mark.sanitize
@pytest.mark.parametrize("slots", [0, pytest.param(7, marks=on_a_gpu)])
def test_decode_keeps_its_bits_when_slots_run_short(slots, run, monkeypatch):
    on_cpu = run.device.type == "cpu"
    lengths, heads = ([530], (1, 1)) if on_cpu else ([2600, 40, 1100], (10, 2))
    q, k, v = run.sample((len(lengths),), sum(lengths), heads=heads).values()
    cache = in_pages(k.split(lengths), v.split(lengths))
    monkeypatch.setattr(launch, "WORKSPACE_BYTES", slots * q[0].numel() * 4)
    packing = {"cu_seqlens": offsets([1] * len(lengths)), "cu_seqlens_k": offsets(lengths)}
    decoded = paged_attention(q, **cache)
    monkeypatch.setattr(launch, "choose_most_decoded", lambda _: 0)
    prefilled = attention(q, k, v, **{name: x.to(q.device) for name, x in packing.items()})
    assert_same_bits(decoded, prefilled)


@pytest.mark.parametrize("size", [16, 48, 80, 528, 1040, 2**20 + 16])
def test_a_pages_reciprocal_divides_exactly(size):
    pages = pages_argument(torch.zeros(1, 1), 1, size)
    reciprocal, shift = ((x ^ disguised(0)) >> 4 for x in (pages.reciprocal, pages.shift))
    assert reciprocal < 2**32
    last = (2**30 - 1) // size * size
    for key in (0, size - 1, size, last - 1, last, 2**30 - 1):
        assert key * reciprocal >> shift == key // size


def test_aligned_views_are_read_where_they_lie(run, monkeypatch):
    joined = run.sample((2, 40), heads=(6, 1))["q"]
    views = joined[:, 1:].split([4, 1, 1], 2)
    launches = []
    monkeypatch.setattr(Kernel, "__call__", lambda _, grid, **named: launches.append(named))
    attention(*views)
    (launched,) = launches
    assert [launched[name].data.data_ptr() for name in "qkv"] == [x.data_ptr() for x in views]


@on_a_gpu
def test_lengths_heads_and_masks_compile_nothing_new():
    with compiling_only() as variants:
        for rows, heads, size, options in [
            (32, 1, 128, {}),
            (33, 3, 96, {"causal": False, "key_range": torch.tensor([[0, 5]])}),
            (48, 16, 72, {"window": 1, "cu_seqlens": offsets([47, 1])}),
        ]:
            q = torch.zeros(1, rows, heads, size, dtype=torch.bfloat16)
            attention(q, q[:, :, :1], q[:, :, :1], **options)
    assert len(variants) == 1


@pytest.mark.parametrize(
    ("size", "dtype", "reason"),
    [
        (12, torch.bfloat16, "multiple of 8"),
        (264, torch.float16, "256"),
        (8, torch.float32, "q must"),
    ],
)
def test_a_named_backend_refuses_what_it_cannot_run(size, dtype, reason, run):
    with pytest.raises(BackendError, match=reason):
        attention(**run.sample((1, 4), size=size, dtype=dtype))


@pytest.mark.parametrize("offset", [-7, 2**31 - 1])
def test_an_offset_outside_the_tensor_spoils_only_its_two_sequences(offset, run, unchecked):
    cu_seqlens = torch.tensor([0, 5, 9, 11, 20], dtype=torch.int32, device=run.device)
    packed = run.sample((20,), heads=(1, 1), cu_seqlens=cu_seqlens)

    def others():
        return [torch.cat([x[:5], x[11:]]) for x in run.both(packed).values()]

    expected = others()
    packed["cu_seqlens"][2] = offset
    assert_same_bits(others(), expected)
