"""Bad arguments are named, and bad values that nobody checked stay within bounds."""

import dataclasses

import pytest
import torch

from samebits.core import BackendError, trace
from samebits.core.testing import assert_same_bits
from samebits.linattn import StateCache, chunk_size, gdn, gdn2, kda, steps
from samebits.linattn.samples import cache_for, sample, tokens_of

Z = torch.zeros
SIZES = {"key_heads": 2, "value_heads": 4, "key_dim": 32, "value_dim": 48}
BAD_OFFSETS = [[1, 3, 6], [0, 4, 3], [0, 3, 7], [0, -(2**40), 6], [0, 2**62, 6], [-1, 3, 6]]


def valid(rule="gdn", lengths=(2, 3)):
    return sample(rule, lengths, heads=(2, 4), dims=(32, 48))


def half(*shape):
    return Z(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("changed", "error", "text"),
    [
        ({"q": half(2, 3, 2, 32).int()}, TypeError, "q must have dtype"),
        ({"q": half(6, 2, 32)}, ValueError, r"q must be \[B, T, H, K\]"),
        ({"q": half(2, 3, 2, 0)}, ValueError, "K at least 1"),
        ({"k": half(2, 3, 1, 32)}, ValueError, "k must have the shape of q"),
        ({"v": Z(2, 3, 4, 48)}, TypeError, "v must have the dtype of q"),
        ({"v": half(2, 3, 3, 48)}, ValueError, "multiple of q's 2 heads"),
        ({"v": half(2, 4, 4, 48)}, ValueError, "v must be"),
        ({"g": Z(2, 3, 4, 32)}, ValueError, r"g must have shape \[2, 3, 4\]"),
        ({"g": Z(2, 3, 4).double()}, TypeError, "g must have dtype"),
        ({"beta": None}, TypeError, "beta must be a tensor"),
        ({"initial_state": Z(2, 4, 32, 48)}, ValueError, "initial_state .* V-major"),
        ({"cu_seqlens": torch.tensor([0, 3, 6])}, ValueError, r"q must be \[1, T"),
        ({"cu_seqlens": Z(3)}, TypeError, "cu_seqlens must have dtype"),
        ({"cu_seqlens": Z(0).int()}, ValueError, r"cu_seqlens must be \[N \+ 1\]"),
        ({"scale": float("nan")}, ValueError, "scale must be between"),
        ({"checkpoint_every": 96}, ValueError, "checkpoint_every must be a multiple of 64"),
        ({"checkpoint_every": 0}, ValueError, "checkpoint_every must be between"),
        ({"A_log": Z(4)}, ValueError, "A_log .* needs use_gate_in_kernel"),
        ({"use_gate_in_kernel": True, "A_log": Z(2)}, ValueError, "A_log must have shape"),
        ({"use_gate_in_kernel": True, "dt_bias": Z(5)}, ValueError, "dt_bias must have shape"),
        ({"use_gate_in_kernel": True, "lower_bound": 1.0}, ValueError, "lower_bound must be"),
        ({"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
        ({"slots": [0, 1]}, ValueError, "no cache was given"),
        ({"cache": Z(2)}, TypeError, "cache must be a StateCache"),
    ],
)
def test_a_bad_argument_is_named(changed, error, text):
    with pytest.raises(error, match=text):
        gdn(**valid() | changed)


def test_each_rule_has_its_own_shapes():
    with pytest.raises(ValueError, match=r"g must have shape \[2, 3, 4, 32\]"):
        kda(**valid())
    with pytest.raises(ValueError, match=r"w must have shape \[2, 3, 4, 48\]"):
        gdn2(**valid("gdn2") | {"w": Z(2, 3, 4, 32)})
    with pytest.raises(ValueError, match="rule must be"):
        chunk_size("gla")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"dtype": torch.float64}, "q must be bfloat16 or float16, got torch.float64"),
        ({"dtype": torch.float32}, "q must be bfloat16 or float16, got torch.float32"),
        ({"dims": (32, 257)}, "at most 256"),
    ],
)
def test_what_triton_does_not_take_goes_to_the_reference(options, text, run):
    inputs = run.moved(sample("gdn", (1, 2), **options))
    with pytest.raises(BackendError, match=text):
        gdn(**inputs, backend="triton")
    with trace() as records:
        gdn(**inputs)
    assert [record.backend for record in records] == ["reference"]
    assert cache_for("gdn", 1, inputs).backend == "reference"


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda c: gdn(**valid(), cache=c, slots=[0]), ValueError, "one entry a sequence"),
        (lambda c: gdn(**valid(), cache=c, slots=Z(2)), TypeError, "slots must have dtype"),
        (lambda c: gdn(**valid(), cache=c, slots=[0, 1.0]), TypeError, "must be an integer"),
        (lambda c: gdn(**valid(), cache=c, slots=Z(2, 1).int()), ValueError, "one dimension"),
        (lambda c: gdn(**valid(lengths=(4, 1)), cache=c), ValueError, "too few"),
        (lambda c: gdn(**valid(), cache=c, checkpoint_every=64), ValueError, "checkpoint_every"),
        (lambda c: gdn(**valid(), cache=c, initial_state=Z(2, 4, 48, 32)), ValueError, "load"),
        (lambda c: c.reset(3), ValueError, r"slots must be in \[0, 3\)"),
        (lambda c: c.read(torch.tensor([-2])), ValueError, r"slots must be in \[0, 3\)"),
        (lambda c: c.copy([0, 1], [2]), ValueError, "source must have one slot"),
        (lambda c: c.copy(0, torch.tensor([1, 1])), ValueError, "target must be distinct"),
        (lambda c: c.load(0, Z(1, 4, 32, 48)), ValueError, "states .* V-major"),
    ],
)
def test_a_bad_use_of_a_cache_is_named(action, error, text):
    with pytest.raises(error, match=text):
        action(cache_for("gdn", 3, valid()))


@pytest.mark.parametrize(
    "changed", [{"rule": "gla"}, {"slots": 0}, {"value_heads": 3}, {"dtype": torch.int8}], ids=str
)
def test_a_bad_cache_is_named(changed):
    arguments = {"rule": "gdn", "slots": 1, **SIZES, "dtype": torch.float16, "device": "cpu"}
    with pytest.raises(ValueError, match=next(iter(changed))):
        StateCache(**arguments | changed)


@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
def test_malformed_offsets_raise_when_validated(offsets, run):
    inputs = sample("gdn", [3, 3]) | {"cu_seqlens": torch.tensor(offsets)}
    with pytest.raises(ValueError, match="cu_seqlens must"):
        run.forward("gdn", inputs, validate=True)
    with pytest.raises(ValueError, match="cu_seqlens must"):
        gdn(**inputs)  # on a CPU, always


@pytest.mark.parametrize("slots", [[0, 2], [-2, 0], [1, 1]], ids=str)
def test_malformed_slots_raise_when_validated(slots, run):
    inputs = run.moved(sample("gdn", (2, 1)))
    cache = cache_for("gdn", 2, inputs)
    with pytest.raises(ValueError, match="slots must be"):
        run.forward("gdn", inputs, cache=cache, slots=torch.tensor(slots), validate=True)
    assert not cache.lengths.any()


@pytest.fixture
def unchecked(monkeypatch):
    """Lets a CPU reach the backends with values that only a GPU would bring them."""
    for op in (steps.ATTEND["gdn"], steps.APPEND["gdn"]):
        monkeypatch.setattr(op, "step", dataclasses.replace(op.step, check_values=None))


@pytest.mark.sanitize
@pytest.mark.parametrize("offsets", BAD_OFFSETS[:5], ids=str)
def test_unchecked_malformed_offsets_give_nan(offsets, backend, run, unchecked):
    inputs = run.moved(sample("gdn", [3, 3]) | {"cu_seqlens": torch.tensor(offsets)})
    results = run.both("gdn", inputs, output_final_state=True, checkpoint_every=64)
    assert all(x.isnan().all() for x in results.values())
    cache = cache_for("gdn", 2, inputs)
    assert gdn(**inputs, cache=cache).output.isnan().all()
    assert not cache.lengths.any()
    assert not cache.read().any()


@pytest.mark.sanitize
def test_an_unchecked_bad_slot_gives_nan_and_spares_the_rest(backend, run, unchecked):
    inputs = run.moved(sample("gdn", (4, 2)))
    cache, slots = cache_for("gdn", 2, inputs), torch.tensor([2, 1, -2, 2**40])
    output, state, _ = run.forward("gdn", inputs, cache=cache, slots=slots, output_final_state=True)
    assert output[[0, 2, 3]].isnan().all()
    assert state[[0, 2, 3]].isnan().all()
    assert_same_bits(output[1:2], gdn(**tokens_of(inputs, slice(1, 2))).output)
    assert cache.lengths.tolist() == [0, 2]
