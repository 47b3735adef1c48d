"""Outputs and gradients against the float64 recurrence."""

import math

import pytest
import torch

from samebits.core.testing import assert_same_bits, normal
from samebits.linattn.oracle import recurrence
from samebits.linattn.samples import TOKEN_INPUTS, sample, tokens_of

# Of a tensor's norm: two units in the last place of a number near 2.
LIMIT = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2e-6, torch.float64: 1e-13}


def assert_accurate(run, rule, inputs, factor=1):
    run.assert_close(run.both(rule, inputs), run.exact(inputs), factor * LIMIT[inputs["q"].dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_the_reference_in_wide_types(rule, dtype, fused, run):
    inputs = sample(rule, [66, 0, 5], heads=(2, 4), dims=(5, 7), fused=fused, states=True)
    inputs |= {
        n: x.to(dtype) for n, x in inputs.items() if torch.is_tensor(x) and n != "cu_seqlens"
    }
    run.assert_close(run.both(rule, inputs, backend="reference"), run.exact(inputs), LIMIT[dtype])


@pytest.mark.sanitize
def test_odd_chunks_short_tails_and_grouped_heads(rule, backend, run):
    assert_accurate(run, rule, sample(rule, [129, 0, 1], heads=(2, 4), states=True))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("rule", "dims", "dtype"),
    [
        ("gdn", (128, 128), torch.bfloat16),
        ("gdn", (64, 64), torch.float16),
        ("gdn", (256, 256), torch.bfloat16),
        ("gdn", (96, 192), torch.bfloat16),
        ("kda", (64, 64), torch.float16),
        ("kda", (192, 96), torch.float16),
        ("gdn2", (33, 50), torch.bfloat16),
    ],
    ids=str,
)
def test_head_sizes(rule, dims, dtype, kernels, run):
    inputs = sample(rule, (1, 100), dims=dims, dtype=dtype, states=True)
    assert_accurate(run, rule, inputs | {"use_qk_l2norm_in_kernel": True})


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("gdn", {"allow_neg_eigval": True, "scale": -0.7, "A_log": None, "dt_bias": None}),
        ("gdn", {"lower_bound": -2.0}),
        ("kda", {"lower_bound": -5.0, "allow_neg_eigval": True}),
        ("gdn2", {"lower_bound": -1.0, "A_log": None}),
    ],
    ids=str,
)
def test_fused_options(rule, options, backend, run):
    inputs = sample(rule, (2, 40), heads=(1, 2), fused=True, seed=3) | options
    assert_accurate(run, rule, inputs, factor=2)  # the parameters' gradients are sums that cancel


@pytest.mark.parametrize("gate", [-20.0, -28.0])
def test_strong_gates_keep_even_their_tiny_gradients(rule, gate, backend, run):
    inputs = sample(rule, (1, 70), states=True)
    assert_accurate(run, rule, inputs | {"g": torch.full_like(inputs["g"], gate)})


def test_a_gate_of_minus_infinity_resets_the_state(rule, backend, run):
    inputs = sample(rule, (1, 80), states=True)
    inputs["g"][:, [9, 10, 63, 70]] = -math.inf
    inputs["g"][:, 30] = torch.finfo(torch.float32).min
    results = run.both(rule, inputs)
    run.assert_close(results, run.exact(inputs), LIMIT[torch.bfloat16])
    assert not results["g"][:, [9, 10, 30, 63, 70]].any()
    other = run.forward(rule, inputs, initial_state=inputs["initial_state"] * 1e3)
    assert_same_bits(other.output[:, 9:], results["output"][:, 9:])


def test_extreme_raw_gates_give_no_nan(rule, backend, run):
    inputs = sample(rule, (1, 12), heads=(1, 2), fused=True)
    for at, value in enumerate((math.inf, -math.inf, 1e30, -1e30, 100.0, -100.0)):
        inputs["g"][:, 2 * at] = value
    inputs["q"][:, 3] = inputs["k"][:, 5] = 0
    assert all(x.isfinite().all() for x in run.both(rule, inputs).values())


def test_a_nan_gate_is_not_hidden(rule, backend, run):
    inputs = sample(rule, (2, 5), states=True)
    clean = run.forward(rule, inputs)
    inputs["g"][0, 2] = math.nan
    output, state, _ = run.forward(rule, inputs)
    assert output[0, 2:].isnan().all()
    assert state[0].isnan().all()
    assert_same_bits((output[1], state[1]), (clean.output[1], clean.final_state[1]))


def correlated(rule, tokens, spread, key_seed=5):
    inputs = sample(rule, (1, tokens), states=True)
    keys = normal((32,), key_seed) + spread * normal(inputs["k"].shape, 6)
    inputs["k"] = torch.nn.functional.normalize(keys, dim=-1).bfloat16()
    inputs["g"] = -0.02 + 0.01 * inputs["g"]
    return inputs | {n: torch.ones_like(inputs[n]) for n in ("beta", "b", "w") if n in inputs}


@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_repeated_and_correlated_keys(rule, spread, kernels, run):
    """Each update cancels most of the last, which magnifies any chunked form's roundings."""
    inputs = correlated(rule, 128, spread)
    results, exact = run.both(rule, inputs), run.exact(inputs)
    if spread == 0:  # this one is a difference of two such sums; FLA's is as far off
        erase = "b" if rule == "gdn2" else "beta"
        run.assert_close({erase: results.pop(erase)}, {erase: exact.pop(erase)}, 2**-3)
    run.assert_close(results, exact, 2**-5)


@pytest.mark.parametrize("key_seed", [1, 2, 3, 4])
def test_the_gates_gradient_on_a_repeated_key(key_seed, kernels, run):
    """Its error follows how each key happens to round."""
    inputs = correlated("gdn", 128, 0.0, key_seed)
    run.assert_close({"g": run.both("gdn", inputs)["g"]}, {"g": run.exact(inputs)["g"]}, 2**-5)


def one_key(rule, tokens, gate):
    """The key's squared norm lies about halfway between two bfloat16 values, the worst place."""
    inputs = sample(rule, (1, tokens), dims=(128, 128), states=True)
    inputs["k"][:] = 0
    inputs["k"][..., :65] = torch.tensor([0.125] * 64 + [0.06])
    inputs["k"] *= normal((128,), 5).sign()
    inputs["g"].fill_(gate)
    del inputs["initial_state"]  # it would drown the error
    return inputs | {n: torch.ones_like(inputs[n]) for n in ("beta", "b", "w") if n in inputs}


@pytest.mark.parametrize(("tokens", "gate"), [(130, -3e-5), (128, 0.0), (100, -3e-4)])
def test_one_repeated_key_with_gates_near_zero(rule, tokens, gate, kernels, run):
    """The inverse's rounding errors all have one sign, and nothing decays them."""
    inputs = one_key(rule, tokens, gate)
    wide = {n: x.double() if torch.is_tensor(x) else x for n, x in inputs.items()}
    results = {n: x.cpu() for n, x in zip("os", run.forward(rule, inputs), strict=False)}
    run.assert_close(results, dict(zip("os", recurrence(**wide), strict=True)), 2**-5)


def test_correlated_keys_over_8192_tokens(backend, run):
    inputs = correlated("gdn", 8192, 0.3)
    output, state, _ = run.forward("gdn", inputs)
    wide = {n: x.double() if torch.is_tensor(x) else x for n, x in inputs.items()}
    exact = recurrence(**wide)
    results = {"output": output.cpu(), "final_state": state.cpu()}
    run.assert_close(results, dict(zip(results, exact, strict=True)), 2**-5)


def test_narrower_rules_are_special_cases(run):
    inputs = sample("gdn", (1, 20), dtype=torch.float32, states=True)
    options = {"backend": "reference"}
    expected = run.forward("gdn", inputs, **options)
    per_channel = {n: inputs[n][..., None].expand_as(inputs["k"]) for n in ("g", "beta")}
    assert_same_bits(run.forward("kda", inputs, g=per_channel["g"], **options), expected)
    del inputs["beta"]
    options |= {"g": per_channel["g"], "b": per_channel["beta"], "w": per_channel["beta"]}
    assert_same_bits(run.forward("gdn2", inputs, **options), expected)


def test_a_bfloat16_initial_state_is_widened(backend, run):
    inputs = sample("gdn", (1, 5), states=True)
    narrow = inputs["initial_state"].bfloat16()
    expected = run.both("gdn", inputs, initial_state=narrow.float())
    expected["initial_state"] = expected["initial_state"].bfloat16()
    assert_same_bits(run.both("gdn", inputs, initial_state=narrow), expected)


@pytest.mark.sanitize
def test_tokens_past_the_last_offset_are_padding(rule, backend, run):
    inputs = sample(rule, [3, 4, 70], heads=(1, 2), fused=True)
    inputs["cu_seqlens"] = inputs["cu_seqlens"][:-1]
    tokens = [name for name in TOKEN_INPUTS if name in inputs]
    for name in tokens:
        inputs[name][:, 7:] = math.nan
    upstream = normal(inputs["v"].shape, 1)
    upstream[:, 7:] = math.nan
    padded = run.both(rule, inputs, [upstream])
    expected = run.both(rule, tokens_of(inputs, (slice(None), slice(7))), [upstream[:, :7]])
    for name in ("output", *tokens):
        assert_same_bits(padded[name][:, :7], expected[name], label=name)
        assert_same_bits(padded[name][:, 7:], torch.zeros_like(padded[name][:, 7:]), label=name)
    for name in ("A_log", "dt_bias"):
        torch.testing.assert_close(padded[name], expected[name])
