"""A sequence's bits don't depend on its packing, on checkpoints or on what backward saves."""

from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.core.testing import assert_same_bits, normal
from samebits.linattn import chunk_size
from samebits.linattn.samples import TOKEN_INPUTS, sample, tokens_of

LENGTHS = st.sampled_from([0, 1, 63, 64, 65]) | st.integers(0, 140)


def alone(inputs, number):
    start, stop = inputs["cu_seqlens"][number : number + 2].tolist()
    own = tokens_of(inputs, (slice(None), slice(start, stop)))
    return own | {"cu_seqlens": None, "initial_state": inputs["initial_state"][number, None]}


@settings(max_examples=3)
@given(lengths=st.lists(LENGTHS, min_size=2, max_size=3), seed=st.integers(0, 99))
def test_a_packed_sequence_has_the_bits_that_it_has_alone(rule, backend, run, lengths, seed):
    inputs = sample(rule, lengths, fused=True, states=True, seed=seed)
    upstream = [normal(inputs[name].shape, seed) for name in ("v", "initial_state")]
    packed = run.both(rule, inputs, upstream)
    for number, span in enumerate(pairwise([0, *accumulate(lengths)])):
        rows, state = (slice(None), slice(*span)), (number, None)
        results = run.both(rule, alone(inputs, number), [upstream[0][rows], upstream[1][state]])
        for name in results.keys() - {"A_log", "dt_bias"}:
            assert_same_bits(
                packed[name][state if "state" in name else rows], results[name], label=name
            )


def test_dense_and_every_form_of_packed_agree(backend, run):
    inputs = sample("gdn", (2, 66))
    dense = run.both("gdn", inputs)
    flat = {name: x.flatten(0, 1) for name, x in inputs.items()}
    for tokens, dtype in ((flat, torch.int32), (tokens_of(flat, None), torch.int64)):
        packed = run.both("gdn", tokens, cu_seqlens=torch.tensor([0, 66, 132], dtype=dtype))
        assert packed["output"].shape == tokens["v"].shape
        assert_same_bits({name: x.view(dense[name].shape) for name, x in packed.items()}, dense)


def test_no_initial_state_is_a_zero_one(rule, backend, run):
    inputs = sample(rule, (1, 10), states=True)
    zeros = run.both(rule, inputs, initial_state=torch.zeros_like(inputs["initial_state"]))
    del zeros["initial_state"]
    assert_same_bits(run.both(rule, inputs, initial_state=None), zeros)


@pytest.mark.sanitize
@pytest.mark.parametrize("lengths", [[0, 4, 0], [0, 0], (2, 0)], ids=str)
def test_an_empty_sequence_passes_its_state_and_gradient_through(lengths, backend, run):
    inputs = sample("gdn", lengths, fused=True, states=True)
    upstream = [normal(inputs[name].shape, 1) for name in ("v", "initial_state")]
    results = run.both("gdn", inputs, upstream)
    assert_same_bits(results["final_state"][[0, -1]], inputs["initial_state"][[0, -1]])
    assert_same_bits(results["initial_state"][[0, -1]], upstream[1][[0, -1]])


def test_many_sequences(kernels, run):
    """More than the planner takes in one step, nearly all of them empty."""
    lengths = [0] * 300
    lengths[3], lengths[255], lengths[256], lengths[299] = 2, 65, 1, 3
    inputs = sample("gdn", lengths)
    fewer = torch.tensor([0, 2, 67, 68, 71], dtype=torch.int32)
    assert_same_bits(run.forward("gdn", inputs), run.forward("gdn", inputs, cu_seqlens=fewer))


@pytest.mark.sanitize
def test_saved_states_change_no_bit(rule, backend, run):
    inputs = sample(rule, [70, 3], states=True)
    assert_same_bits(run.both(rule, inputs, save_states=True), run.both(rule, inputs))


def test_a_plain_state_is_exact_at_a_chunk_boundary(rule, backend, run):
    inputs, cut = sample(rule, (1, 75), states=True), chunk_size(rule)
    whole = run.forward(rule, inputs)
    state = run.forward(rule, tokens_of(inputs, (slice(None), slice(cut)))).final_state
    rest = run.forward(
        rule, tokens_of(inputs, (slice(None), slice(cut, None))), initial_state=state
    )
    assert_same_bits(rest[:2], (whole.output[:, cut:], whole.final_state))


@pytest.mark.sanitize
@pytest.mark.parametrize("every", [64, 128])
def test_checkpoints_are_the_states_before_every_nth_token(every, backend, run):
    lengths = [129, 0, 64, 5]
    inputs = sample("gdn", lengths, states=True)
    inputs["v"].requires_grad_()
    output, final_state, (states, offsets) = run.forward("gdn", inputs, checkpoint_every=every)
    assert_same_bits((output, final_state), run.forward("gdn", inputs)[:2])
    assert not states.requires_grad
    assert len(states) == sum(lengths) // every + len(lengths)
    assert offsets.tolist() == [0, *accumulate(-(-length // every) for length in lengths)]
    expected = [
        run.forward("gdn", tokens_of(alone(inputs, number), (slice(None), slice(at)))).final_state
        for number, length in enumerate(lengths)
        for at in range(0, length, every)
    ]
    unused = torch.zeros_like(states[len(expected) :])
    assert_same_bits(states, torch.cat([*expected, unused]))


def test_checkpoints_of_a_dense_batch(backend, run):
    inputs = sample("gdn", (2, 65), states=True)
    dense = run.forward("gdn", inputs, checkpoint_every=64).checkpoints
    flat = {n: x.flatten(0, 1) if n in TOKEN_INPUTS else x for n, x in inputs.items()}
    offsets = torch.tensor([0, 65, 130], dtype=torch.int32)
    packed = run.forward("gdn", flat, checkpoint_every=64, cu_seqlens=offsets).checkpoints
    assert_same_bits(dense, packed)


def test_slices_of_one_projection_are_read_where_they_lie(kernels, run):
    from samebits.linattn.triton.tiles import view

    inputs = run.moved(sample("gdn", (2, 9), heads=(2, 2)))
    together = torch.cat([inputs[name].flatten(2) for name in "qkv"], 2)
    slices = {n: x.unflatten(2, (2, 32)) for n, x in zip("qkv", together.chunk(3, 2), strict=True)}
    assert all(view(x).data is x for x in slices.values())
    assert_same_bits(run.both("gdn", inputs | slices), run.both("gdn", inputs))
