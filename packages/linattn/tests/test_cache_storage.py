"""A cache that is copied, stored, or kept in the caller's buffers."""

import copy
import io
import math
import pickle
from pathlib import Path

import pytest
import torch

from samebits.core import BackendError
from samebits.core.testing import assert_same_bits
from samebits.linattn import StateCache, gdn
from samebits.linattn.samples import cache_for, sample, tokens_of

DATA = Path(__file__).with_name("data")
SIZES = {"key_heads": 1, "value_heads": 2, "key_dim": 8, "value_dim": 16}


def span(inputs, start, stop):
    return tokens_of(inputs, (slice(None), slice(start, stop)))


def small(rule, lengths, run):
    return run.moved(sample(rule, lengths, heads=(1, 2), dims=(8, 16)))


def reloaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def through_a_state_dict(cache):
    twin = StateCache(cache.rule, cache.slots, **SIZES, dtype=cache.dtype, device=cache.device)
    twin.load_state_dict(reloaded(cache.state_dict(), weights_only=True, map_location="cpu"))
    return twin


def pools(state_dict):
    return {name: x for name, x in state_dict.items() if torch.is_tensor(x)}


CLONES = [
    copy.deepcopy,
    lambda cache: pickle.loads(pickle.dumps(cache)),
    lambda cache: reloaded(cache, weights_only=False),
    through_a_state_dict,
]


def test_a_clone_made_in_inference_mode_continues_in_either_mode(backend, run):
    inputs = small("gdn", (1, 5), run)
    whole, cache = gdn(**inputs).output, cache_for("gdn", 1, inputs)
    with torch.inference_mode():
        gdn(**span(inputs, 0, 3), cache=cache)
        twins = [clone(cache) for clone in CLONES]
    for twin in twins:
        assert_same_bits(gdn(**span(inputs, 3, 4), cache=twin).output, whole[:, 3:4])
        with torch.inference_mode():
            assert_same_bits(gdn(**span(inputs, 4, 5), cache=twin).output, whole[:, 4:])
        twin.reset()
    assert cache.lengths.tolist() == [3]


def test_a_loaded_cache_follows_its_pools(backend, run):
    inputs = small("gdn", (1, 2), run)
    moved = reloaded(cache_for("gdn", 1, inputs), weights_only=False, map_location="meta")
    assert moved.device == moved.lengths.device == torch.device("meta")
    with pytest.raises(ValueError, match="cache was made for device meta"):
        gdn(**inputs, cache=moved)


@pytest.mark.gpu
def test_a_gpus_cache_on_the_host_refuses_calls_and_can_go_back(kernels, run):
    inputs = small("gdn", (1, 5), run)
    cache = cache_for("gdn", 1, inputs)
    gdn(**span(inputs, 0, 3), cache=cache)
    on_host = reloaded(cache, weights_only=False, map_location="cpu")
    with pytest.raises(BackendError, match=f"can't run on {kernels}: .* the device is cpu"):
        on_host.read()
    back = reloaded(on_host, weights_only=False, map_location=run.device)
    assert_same_bits(gdn(**span(inputs, 3, 5), cache=back).output, gdn(**inputs).output[:, 3:])


@pytest.mark.parametrize("kept_by", ["reference", "triton"])
@pytest.mark.parametrize("version", ["0.1.0", "format-1"])
def test_a_stored_sample_of_each_format_continues(version, kept_by):
    """Each holds the first 67 of these tokens in slot 1, so Triton's has an open chunk."""
    inputs = sample("gdn", (1, 70), heads=(1, 1), dims=(8, 8)) | {"backend": kept_by}
    path = DATA / f"cache-{version}-{kept_by}.pt"
    if version == "0.1.0":
        cache = torch.load(path, weights_only=False)
    else:
        cache = cache_for("gdn", 2, inputs, backend=kept_by)
        cache.load_state_dict(torch.load(path, weights_only=True))
    assert (cache.slots, cache.backend, cache.lengths.tolist()) == (2, kept_by, [0, 67])
    rest = gdn(**span(inputs, 67, 70), cache=cache, slots=[1]).output
    # The interpreter's products are NumPy's, whose last bits follow the machine.
    tolerance = 0 if kept_by == "reference" else 2**-7
    expected = gdn(**inputs).output[:, 67:]
    assert (rest - expected).float().norm() <= tolerance * expected.float().norm()


@pytest.mark.parametrize(
    ("changed", "error", "text"),
    [
        ({"format": 2}, ValueError, "has format 2, and this samebits-linattn reads format 1"),
        ({"rule": "kda"}, ValueError, "has rule kda, and this cache has gdn"),
        ({"slots": 3}, ValueError, "has slots 3"),
        ({"key_dim": 16}, ValueError, "has key_dim 16"),
        ({"dtype": torch.float16}, ValueError, "has dtype torch.float16"),
        ({"backend": "cuda"}, ValueError, "has backend cuda"),
        ({"backend": None}, ValueError, r"lacks \['backend'\]"),
        ({"lengths": None}, ValueError, "must have the tensors"),
        ({"lengths": torch.zeros(2)}, TypeError, r"\['lengths'\] must have dtype"),
        ({"lengths": torch.zeros(3).long()}, ValueError, r"\['lengths'\] must have shape \[2\]"),
        ({"lengths": torch.zeros(2, device="meta").long()}, ValueError, "must hold data"),
    ],
    ids=str,
)
def test_a_wrong_state_dict_is_named_and_changes_nothing(changed, error, text):
    inputs = sample("gdn", (2, 1), heads=(1, 2), dims=(8, 16))
    cache = cache_for("gdn", 2, inputs)
    wrong = {name: x for name, x in (cache.state_dict() | changed).items() if x is not None}
    gdn(**inputs, cache=cache)
    before = pools(cache.state_dict())
    with pytest.raises(error, match=text):
        cache.load_state_dict(wrong)
    assert_same_bits(pools(cache.state_dict()), before)


def paged(rule, slots, device, gap=32):
    """As an engine keeps them: a page for each slot, between two that aren't the cache's."""
    form = {**SIZES, "dtype": torch.bfloat16, "device": device}
    layout = StateCache.slot_layout(rule, **form)
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layout.values()]
    pages = torch.full((slots + 2, sum(sizes) + gap), 255, dtype=torch.uint8, device=device)
    columns = pages[1:-1, : sum(sizes)].split(sizes, 1)
    buffers = {
        name: part.view(dtype).unflatten(1, shape)
        for part, (name, (shape, dtype)) in zip(columns, layout.items(), strict=True)
    }
    return pages, buffers, form


@pytest.mark.sanitize
def test_a_cache_in_an_engines_pages(rule, backend, run):
    inputs = small(rule, (2, 67), run)
    whole = run.forward(rule, inputs, output_final_state=True)
    with torch.inference_mode():
        pages, buffers, form = paged(rule, 4, run.device)
    cache = StateCache(rule, 4, **form, buffers=buffers)
    assert (pages == 255).all()
    cache.reset([3, -1, 0])

    def step(cache, start, stop, *slots):
        chosen = torch.tensor(slots, device=run.device)
        output = run.forward(rule, span(inputs, start, stop), cache=cache, slots=chosen).output
        assert_same_bits(output, whole.output[:, start:stop])

    step(cache, 0, 63, 3, 0)
    with torch.inference_mode():
        pages[2].copy_(pages[4])  # the engine moves slot 3 to slot 1
    step(cache, 63, 64, 1, 0)
    step(cache, 64, 65, 1, 0)
    cache.copy(0, 3)
    step(StateCache(rule, 4, **form, buffers=buffers), 65, 67, 1, 3)
    assert_same_bits(cache.read([1, 3]), whole.final_state)
    assert (pages[[0, 3, 5]] == 255).all()
    assert (pages[:, -32:] == 255).all()


def test_a_clone_of_a_cache_in_pages_has_memory_of_its_own(backend, run):
    inputs = small("gdn", (1, 3), run)
    pages, buffers, form = paged("gdn", 1, run.device)
    cache = StateCache("gdn", 1, **form, buffers=buffers)
    cache.reset()
    gdn(**span(inputs, 0, 2), cache=cache)
    twins, whole = [clone(cache) for clone in CLONES], gdn(**inputs).output
    pages.zero_()
    for twin in twins:
        assert_same_bits(gdn(**span(inputs, 2, 3), cache=twin).output, whole[:, 2:])
    assert not pages.any()


def shifted(x, elements):
    return x.as_strided(x.shape, x.stride(), x.storage_offset() + elements)


@pytest.mark.parametrize(
    ("name", "change", "error", "text"),
    [
        ("states", lambda x: x[:2], ValueError, r"\['states'\] must have shape \[3, 2, 16, 8\]"),
        ("states", torch._neg_view, ValueError, "lazily negated view"),
        ("states", lambda x: x.half(), TypeError, r"\['states'\] must have dtype"),
        ("states", lambda x: x.to("meta"), ValueError, r"\['states'\] must be on cpu"),
        ("states", lambda x: x.mT.contiguous().mT, ValueError, "contiguous within a slot"),
        ("states", lambda x: shifted(x, -1), ValueError, "multiple of 16 bytes"),
        ("lengths", lambda x: x.new_zeros(3, 3)[:, :2], ValueError, "24 bytes between slots"),
        ("states", lambda x: x[:1].expand_as(x), ValueError, "0 of 'states' and slot 1 of 'st"),
        ("lengths", lambda x: shifted(x, -2), ValueError, "0 of 'states' and slot 0 of 'len"),
        ("lengths", lambda x: shifted(x, 6), ValueError, "must not overlap"),
        ("extra", lambda x: torch.zeros(3), ValueError, "buffers must have the tensors"),
    ],
)
def test_a_bad_buffer_is_named(name, change, error, text):
    _, buffers, form = paged("gdn", 3, "cpu")
    with pytest.raises(error, match=text):
        StateCache("gdn", 3, **form, buffers=buffers | {name: change(buffers.get(name))})
