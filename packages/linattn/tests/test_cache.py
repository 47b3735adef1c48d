"""Decode = chunked prefill = training, and what else a cache does."""

import math
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.core import BackendError, trace, use_backend
from samebits.core.testing import assert_same_bits
from samebits.linattn import gdn, kda
from samebits.linattn.samples import TOKEN_INPUTS, cache_for, sample, tokens_of


def span(inputs, start, stop, rows=slice(None)):
    return tokens_of(inputs, (rows, slice(start, stop)))


def pack(inputs, spans):
    """Tokens [start, stop) of each (sequence, start, stop), as one packed call."""
    tokens = {
        name: torch.cat([x[number, start:stop] for number, start, stop in spans])
        for name, x in inputs.items()
        if name in TOKEN_INPUTS
    }
    offsets = [0, *accumulate(stop - start for _, start, stop in spans)]
    return inputs | tokens | {"cu_seqlens": torch.tensor(offsets, dtype=torch.int32)}


STEP = st.sampled_from([1, 1, 0, 63, 64]) | st.integers(0, 90)


@settings(max_examples=3)
@given(calls=st.lists(st.tuples(STEP, STEP, st.booleans()), min_size=3, max_size=4))
def test_any_cuts_and_packings_give_the_bits_of_training(rule, backend, run, calls):
    longest = max(sum(call[number] for call in calls) for number in (0, 1))
    inputs = run.moved(sample(rule, (2, longest + 1), fused=True, seed=len(calls)))
    whole = run.forward(rule, inputs).output
    cache, slots, done = cache_for(rule, 4, inputs), (3, 1), [0, 0]
    for *counts, swapped in calls:
        order = (1, 0) if swapped else (0, 1)
        spans = [(number, done[number], done[number] + counts[number]) for number in order]
        chosen = torch.tensor([slots[number] for number in order])
        output = run.forward(rule, pack(inputs, spans), cache=cache, slots=chosen).output
        assert_same_bits(output, torch.cat([whole[number, a:b] for number, a, b in spans]))
        done = [done[0] + counts[0], done[1] + counts[1]]
    assert cache.lengths.tolist() == [0, done[1], 0, done[0]]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("rule", "dims", "dtype"),
    [
        ("gdn", (96, 192), torch.bfloat16),
        ("kda", (64, 64), torch.float16),
        ("gdn2", (33, 50), torch.bfloat16),
    ],
    ids=str,
)
def test_grouped_heads_odd_sizes_and_resets_in_the_gates(rule, dims, dtype, backend, run):
    inputs = run.moved(sample(rule, (1, 67), heads=(1, 2), dims=dims, dtype=dtype))
    inputs["g"][:, 20], inputs["g"][:, 63], inputs["v"][:, :3] = -28.0, -math.inf, -0.0
    whole = run.forward(rule, inputs, output_final_state=True)
    cache = cache_for(rule, 1, inputs)
    for start, stop in ((0, 21), (21, 22), (22, 66), (66, 67)):
        part = run.forward(rule, span(inputs, start, stop), cache=cache, output_final_state=True)
        assert_same_bits(part.output, whole.output[:, start:stop])
    assert_same_bits(part.final_state, whole.final_state)


@pytest.mark.gpu
def test_a_token_at_a_time_at_a_models_size(rule, kernels, run):
    inputs = run.moved(sample(rule, (3, 200), heads=(2, 4), dims=(128, 128), fused=True))
    cache = cache_for(rule, 3, inputs)
    steps = [run.forward(rule, span(inputs, at, at + 1), cache=cache).output for at in range(200)]
    whole = run.forward(rule, inputs, output_final_state=True)
    assert_same_bits((torch.cat(steps, 1), cache.read()), whole[:2])


def test_a_copy_shares_a_prefix_and_a_reset_forgets_it(backend, run):
    inputs = run.moved(sample("gdn", (2, 75)))
    for x in inputs.values():
        x[1, :70] = x[0, :70]
    whole, cache = gdn(**inputs).output, cache_for("gdn", 4, inputs)
    gdn(**span(inputs, 0, 70, slice(1)), cache=cache, slots=2)
    cache.copy(2, [0, -1, 3])
    cache.copy([-1], [3])
    assert cache.lengths.tolist() == [70, 0, 70, 70]
    assert_same_bits(gdn(**span(inputs, 70, 75), cache=cache, slots=[3, 0]).output, whole[:, 70:])
    cache.reset(torch.tensor([3, -1], device=run.device))
    assert_same_bits(gdn(**span(inputs, 0, 4), cache=cache, slots=[3, 1]).output, whole[:, :4])
    cache.reset()
    assert not cache.read().any()
    assert not cache.lengths.any()


def test_stale_rows_leave_no_trace(rule, backend, run):
    inputs = run.moved(sample(rule, (1, 9)))
    cache = cache_for(rule, 1, inputs)
    run.forward(rule, {n: torch.full_like(x, math.nan) for n, x in inputs.items()}, cache=cache)
    cache.reset(0)
    parts = [run.forward(rule, span(inputs, *cut), cache=cache).output for cut in ((0, 2), (2, 3))]
    assert_same_bits(torch.cat(parts, 1), run.forward(rule, inputs).output[:, :3])


def test_load_and_read_exchange_plain_states(backend, run):
    inputs = run.moved(sample("gdn", (2, 7), states=True))
    whole, initial = gdn(**inputs), inputs.pop("initial_state")
    cache = cache_for("gdn", 3, inputs)
    gdn(**inputs, cache=cache)
    cache.load([2, 0], initial)
    assert_same_bits(cache.read([2, 0]), initial)
    assert_same_bits(gdn(**inputs, cache=cache, slots=[2, 0]), whole)
    assert_same_bits(cache.read([0, 0, 2]), whole.final_state[[1, 1, 0]])
    assert cache.lengths.tolist() == [7, 7, 7]


@pytest.mark.sanitize
def test_slot_minus_one_is_padding(backend, run):
    inputs = run.moved(sample("gdn", (3, 66)))
    cache, twin = cache_for("gdn", 2, inputs), cache_for("gdn", 2, inputs)
    inputs["v"][0] = math.nan
    slots = torch.tensor([-1, 0, -1], device=run.device)
    output, state, _ = gdn(**inputs, cache=cache, slots=slots, output_final_state=True)
    expected = gdn(**tokens_of(inputs, slice(1, 2)), cache=twin, output_final_state=True)
    assert_same_bits((output[1:2], state[1:2]), expected[:2])
    for padding in (output[[0, 2]], state[[0, 2]]):
        assert_same_bits(padding, torch.zeros_like(padding))
    assert_same_bits((cache.read(), cache.lengths), (twin.read(), twin.lengths))


def test_a_cached_call_takes_inputs_that_require_gradients_and_has_none(backend, run):
    inputs = run.moved(sample("gdn", (1, 3)))
    inputs["v"].requires_grad_()
    cache = cache_for("gdn", 1, inputs)
    with trace() as records:
        output = gdn(**inputs, cache=cache).output
    assert [(record.op, record.backend) for record in records] == [("cached_gdn", backend)]
    assert_same_bits(output, gdn(**inputs).output)
    assert not cache.read().requires_grad
    with pytest.raises(RuntimeError, match="cached_gdn has no gradient"):
        output.sum().backward()


def test_a_cache_made_in_inference_mode_works_outside_it(backend, run):
    inputs = run.moved(sample("gdn", (1, 3)))
    with torch.inference_mode():
        cache = cache_for("gdn", 1, inputs)
        gdn(**span(inputs, 0, 2), cache=cache)
    assert_same_bits(gdn(**span(inputs, 2, 3), cache=cache).output, gdn(**inputs).output[:, 2:])
    cache.reset()


def test_a_compiled_step_advances_the_cache(backend, run):
    inputs = run.moved(sample("gdn", (2, 3)))
    cache, slots = cache_for("gdn", 2, inputs), torch.tensor([1, 0], device=run.device)
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager" if run.device.type == "cpu" else "inductor")
    def step(first, second):
        gdn(**first, cache=cache, slots=slots)  # unused, and still not to be dropped
        return gdn(**second, cache=cache, slots=slots).output

    assert_same_bits(step(span(inputs, 0, 2), span(inputs, 2, 3)), gdn(**inputs).output[:, 2:])
    assert cache.lengths.tolist() == [3, 3]


def test_a_cache_refuses_other_calls(run):
    inputs = run.moved(sample("gdn", (2, 3), heads=(1, 2)))
    cache = cache_for("gdn", 2, inputs, backend="triton")
    with pytest.raises(ValueError, match="made for rule gdn, and this call has kda"):
        kda(**run.moved(sample("kda", (2, 3), heads=(1, 2))), cache=cache)
    for changed, text in (
        ({"heads": (2, 2)}, "key_heads"),
        ({"heads": (1, 2), "dims": (32, 64)}, "value_dim"),
        ({"heads": (1, 2), "dtype": torch.float16}, "dtype"),
    ):
        with pytest.raises(ValueError, match=text):
            gdn(**run.moved(sample("gdn", (2, 3), **changed)), cache=cache)
    with pytest.raises(BackendError, match="made for backend triton"):
        gdn(**inputs, cache=cache, backend="reference")
    with use_backend("reference"), pytest.raises(BackendError, match="this call has reference"):
        gdn(**inputs, cache=cache)
    assert not cache.lengths.any()


def test_slots_given_as_numbers_ignore_the_default_device(run):
    inputs = run.moved(sample("gdn", (1, 2)))
    cache = cache_for("gdn", 2, inputs)
    with torch.device("meta"):
        gdn(**inputs, cache=cache, slots=[1])
    assert cache.lengths.tolist() == [0, 2]


def test_a_slot_has_the_size_that_the_readme_states(rule, kernels, run):
    inputs = run.moved(sample(rule, (1, 1), heads=(32, 32), dims=(128, 128)))
    sizes = {"gdn": 3_162_120, "kda": 4_202_504}
    sizes["gdn2"] = 4_718_600 if kernels == "cuda" else 6_291_464
    assert cache_for(rule, 2, inputs).bytes_per_slot == sizes[rule]


@pytest.mark.parametrize("packed", [False, True])
def test_a_cached_call_writes_out_and_a_refused_one_changes_nothing(packed, backend, run):
    inputs = run.moved(sample("gdn", [1, 1] if packed else (2, 1)))
    inputs = tokens_of(inputs, 0) if packed else inputs
    cache, twin = (cache_for("gdn", 2, inputs) for _ in range(2))
    for _ in range(3):
        out = torch.full_like(inputs["v"], torch.nan)
        assert gdn(**inputs, cache=cache, out=out).output is out
        assert_same_bits(out, gdn(**inputs, cache=twin).output)
    with pytest.raises(ValueError, match="out overlaps the memory that v spans"):
        gdn(**inputs, cache=cache, out=inputs["v"][:])
    assert cache.lengths.tolist() == [3, 3]
