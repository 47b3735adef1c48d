"""Accuracy against float64, and special values."""

import math

import pytest
import torch

from samebits.attention import attention
from samebits.core.testing import assert_same_bits


@pytest.mark.interpreted
def test_results_and_gradients(each_size, options, backend, run):
    run.assert_as_accurate_as_sdpa(run.sample((1, run.length), size=each_size, **options))


@pytest.mark.interpreted
def test_float16(each_size, backend, run):
    inputs = run.sample((1, run.length // 2), size=each_size, dtype=torch.float16)
    run.assert_as_accurate_as_sdpa(inputs)


@pytest.mark.parametrize("queries", [1, 5, 70])
def test_fewer_queries_than_keys(queries, options, backend, run):
    run.assert_as_accurate_as_sdpa(run.sample((2, queries), run.length, heads=(8, 2), **options))


def test_more_queries_than_keys_without_a_mask(backend, run):
    run.assert_as_accurate_as_sdpa(run.sample((1, run.length), 37, causal=False))


@pytest.mark.parametrize("heads", [(2, 2), (9, 3), (7, 1), (64, 1)], ids=str)
def test_any_ratio_of_heads(heads, backend, run):
    inputs = run.sample((1, run.length // heads[0]), run.length, heads=heads)
    run.assert_as_accurate_as_sdpa(inputs)
    last = attention(**inputs | {"q": inputs["q"][:, -1:]})
    assert_same_bits(last, attention(**inputs)[:, -1:])


@pytest.mark.parametrize("window", [2, 64, 513, 10**6])
def test_any_window(window, backend, run):
    run.assert_as_accurate_as_sdpa(run.sample((1, run.length), window=window))


def test_a_window_of_one_gives_the_values(backend, run):
    inputs = run.sample((1, run.length), window=1)
    group = inputs["q"].shape[2] // inputs["k"].shape[2]
    assert_same_bits(attention(**inputs), inputs["v"].repeat_interleave(group, 2))


def test_a_peaked_softmax(backend, run):
    run.assert_as_accurate_as_sdpa(run.sample((1, run.length), scale=1.0))


def test_a_cap_far_above_the_logits(backend, run):
    """As Gemma 2's. An approximate tanh would lose their low bits."""
    inputs = run.sample((1, run.length), window=75, sinks=True, softcap=50.0)
    run.assert_as_accurate_as_sdpa(inputs)


@pytest.mark.parametrize("sign", [1, -1])
def test_logits_that_are_all_far_from_zero(sign, backend, run):
    inputs = run.sample((1, run.length))
    inputs["q"][..., 0], inputs["k"][..., 0] = sign * 64, 64
    assert run.errors(inputs)["result"] < 2**-8


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 96])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_128k_keys(queries, dtype, backend, run):
    inputs = run.sample((1, queries), 128, heads=(4, 1), dtype=dtype)
    generator = torch.Generator(run.device).manual_seed(0)
    k, v = inputs["k"].new_empty(2, 1, 2**17, 1, 128).normal_(generator=generator)
    run.assert_as_accurate_as_sdpa(inputs | {"k": k, "v": v})


@pytest.mark.interpreted
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("keys", [60, 2100])
def test_a_sink_counts_once(queries, keys, backend, run):
    """With 2100 keys the first segment is empty, and the window lies across two others."""
    inputs = run.sample((1, queries), keys, window=120, sinks=True, softcap=3.0)
    inputs["q"].zero_(), inputs["v"].fill_(1), inputs["sinks"].fill_(4)
    seen = torch.arange(keys - queries + 1, keys + 1, device=run.device).clamp(max=120)
    expected = (seen / (seen + math.exp(4)))[None, :, None, None].expand_as(inputs["q"])
    torch.testing.assert_close(attention(**inputs).float(), expected, rtol=2**-8, atol=0)


def test_sinks_at_the_extremes(backend, run):
    inputs = run.sample((1, 70), window=75, sinks=True, softcap=3.0)
    plain = run.both({name: x for name, x in inputs.items() if name != "sinks"})
    absent = run.both(inputs | {"sinks": torch.full_like(inputs["sinks"], -math.inf)})
    assert not absent.pop("sinks").any()
    assert_same_bits(absent, plain)
    swallowed = run.both(inputs | {"sinks": torch.full_like(inputs["sinks"], 1e4)})
    assert not any(x.any() for x in swallowed.values())


def test_float32_sinks_have_the_bits_of_their_narrow_copy(backend, run):
    inputs = run.sample((1, 70), window=75, sinks=True, softcap=3.0)
    wide = run.both(inputs | {"sinks": inputs["sinks"].float()})
    assert_same_bits(wide | {"sinks": wide["sinks"].bfloat16()}, run.both(inputs))


@pytest.mark.sanitize
def test_queries_before_the_first_key_give_zeros(causal_options, backend, run):
    inputs = run.sample((1, 200), 30, **causal_options)
    upstream = run.upstream(inputs["q"])
    results = run.both(inputs, upstream)
    expected = run.both(inputs | {"q": inputs["q"][:, 170:]}, upstream[:, 170:])
    for name in ("result", "q"):
        assert_same_bits(results[name][:, :170], torch.zeros_like(inputs["q"][:, :170]))
    assert_same_bits(results["result"][:, 170:], expected["result"])
    for name in "kv":
        torch.testing.assert_close(results[name], expected[name], rtol=2**-6, atol=2**-6)


@pytest.mark.interpreted
@pytest.mark.sanitize
@pytest.mark.parametrize(("rows", "keys"), [((0, 5), 5), ((2, 0), 5), ((2, 0), 0), ((2, 5), 0)])
def test_empty_inputs_give_zeros(rows, keys, options, backend, run):
    inputs = run.sample(rows, keys, **options)
    results = run.both(inputs)
    like = {name: inputs.get(name, inputs["q"]) for name in results}
    assert_same_bits(results, {name: torch.zeros_like(x) for name, x in like.items()})


@pytest.mark.parametrize("queries", [1, 70])
def test_a_zero_result_is_positive(queries, backend, run):
    inputs = run.sample((1, queries), 70)
    inputs["v"].fill_(-0.0)
    assert_same_bits(attention(**inputs), torch.zeros_like(inputs["q"]))


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize(("name", "value"), [("v", math.inf), ("v", math.nan), ("k", math.nan)])
def test_one_bad_channel_gives_a_head_of_nan(name, value, queries, backend, run):
    inputs = run.sample((1, queries), 600, heads=(4, 2))
    expected = attention(**inputs)
    expected[:, :, 2:] = math.nan
    inputs[name][0, 3, 1, 5] = value
    assert_same_bits(attention(**inputs), expected)
