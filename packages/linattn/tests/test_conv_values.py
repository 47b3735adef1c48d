"""The convolution's values, packing and state, on every backend."""

import math
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch

from samebits.core.testing import assert_same_bits, normal
from samebits.linattn import causal_conv1d
from samebits.linattn.conv.cases import sample

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LAYOUTS = {
    "transformers": lambda slots, channels, width: torch.zeros(slots, channels, width),
    "vLLM": lambda slots, channels, width: torch.zeros(slots, width + 1, channels)[:, 2:].mT,
}


def on(device, inputs):
    return {name: x.to(device) for name, x in inputs.items()}


def with_gradients(inputs, upstream, wanted=("x", "weight", "bias"), **options):
    leaves = {name: inputs[name].detach().requires_grad_() for name in wanted if name in inputs}
    output = causal_conv1d(**inputs | leaves, **options)
    grads = torch.autograd.grad(output, [*leaves.values()], upstream)
    return {"output": output.detach()} | dict(zip(leaves, grads, strict=True))


def test_products_are_not_rounded_to_16_bits(backend, device):
    x = torch.tensor([-1.015625, 1.0078125] * 3, dtype=BF16, device=device).view(1, 6, 1)
    weight = torch.tensor([[1.0, 1.0078125]], dtype=BF16, device=device)
    assert causal_conv1d(x, weight, activation=None)[0, 1::2, 0].tolist() == [2**-14] * 3


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [2, 3, 4])
def test_an_overflow_reaches_only_the_taps_of_its_own_sequence(width, backend, device):
    inputs = on(device, sample((14, 8), width) | {"cu_seqlens": torch.tensor([0, 9, 12])})
    upstream = normal((14, 8), 5, dtype=BF16).to(device)
    clean = with_gradients(inputs, upstream)
    inputs["x"][12:] = upstream[12:] = math.nan  # padding
    assert_same_bits(with_gradients(inputs, upstream), clean)
    assert not clean["output"][12:].any()
    assert not clean["x"][12:].any()

    inputs["x"][[1, 8]] = upstream[8] = math.nan
    dirty = with_gradients(inputs, upstream)
    untouched = [0, *range(1 + width, 8), *range(9, 14)]
    assert dirty["output"][[1, width, 8]].isnan().all()
    assert_same_bits(dirty["output"][untouched], clean["output"][untouched])
    assert_same_bits(dirty["x"][9:], clean["x"][9:])


def test_a_packed_sequence_has_its_bits_alone(backend, device):
    offsets = [0, 1, 1, 3, 12]
    inputs, upstream = on(device, sample((1, 12, 8))), normal((1, 12, 8), 5, dtype=BF16).to(device)
    packed = with_gradients(
        inputs, upstream, ["x"], cu_seqlens=torch.tensor(offsets, device=device)
    )
    for start, end in pairwise(offsets):
        own = slice(None), slice(start, end)
        alone = with_gradients(inputs | {"x": inputs["x"][own]}, upstream[own], ["x"])
        assert_same_bits(alone, {name: x[own] for name, x in packed.items()})
    assert not torch.equal(causal_conv1d(**inputs), packed["output"])


def test_each_gradient_alone_has_the_bits_of_all(backend, device):
    inputs = on(device, sample((1, 5, 8)))
    whole = with_gradients(inputs, inputs["x"])
    for name in inputs:
        assert_same_bits(with_gradients(inputs, inputs["x"], [name])[name], whole[name])


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [2, 3, 4])
def test_prefill_and_decode_have_the_bits_of_training(width, layout, backend, device):
    inputs, slots = on(device, sample((2, 9, 8), width, FP32)), [3, 1]
    trained, x = causal_conv1d(**inputs), inputs.pop("x")
    with device:
        state = LAYOUTS[layout](4, 8, width).fill_(math.nan)
        for step, cuts in enumerate(
            zip(pairwise([0, 5, 6, 9]), pairwise([0, 0, 1, 9]), strict=True)
        ):
            spans = [(row, slice(*cut)) for row, cut in enumerate(cuts)]
            served = causal_conv1d(
                torch.cat([x[span] for span in spans]),
                **inputs,
                cu_seqlens=torch.tensor([0, *accumulate(end - start for start, end in cuts)]),
                state=state,
                slots=torch.tensor(slots),
                has_initial_state=torch.tensor([step > 0] * 2),
            )
            assert_same_bits(served, torch.cat([trained[span] for span in spans]))
    assert_same_bits(state[slots].mT, x[:, -state.shape[2] :])
    assert state[[0, 2]].isnan().all()


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [1, 6])
def test_a_padded_step_gives_zeros_and_touches_no_slot(length, backend, device):
    inputs, state = on(device, sample((3, length, 8))), normal((3, 8, 3), 4, dtype=BF16).to(device)
    inputs["x"][::2], expected_state = math.nan, state.clone()
    expected = causal_conv1d(**inputs | {"x": inputs["x"][1:2]}, state=expected_state)
    output = causal_conv1d(**inputs, state=state, slots=torch.tensor([-1, 0, -1], device=device))
    assert_same_bits([output[1:2], state], [expected, expected_state])
    assert_same_bits(output[::2], torch.zeros_like(output[::2]))


def test_a_call_without_tokens_clears_only_the_slots_that_start(backend, device):
    inputs, state = on(device, sample((2, 0, 8))), torch.ones(2, 8, 4, dtype=BF16, device=device)
    causal_conv1d(**inputs, state=state)
    causal_conv1d(
        **inputs, state=state, has_initial_state=torch.tensor([True, False], device=device)
    )
    assert state.sum((1, 2)).tolist() == [32, 0]


def test_no_sequences_leave_only_padding(backend, device):
    inputs = on(device, sample((5, 8)) | {"cu_seqlens": torch.tensor([0])})
    assert not any(x.any() for x in with_gradients(inputs, inputs["x"]).values())


def test_a_state_follows_a_compiled_call(device):
    inputs = on(device, sample((2, 1, 8)))
    states = [normal((2, 3, 8), 4, dtype=BF16).to(device).mT for _ in range(2)]
    torch.compiler.reset()
    compiled = torch.compile(causal_conv1d, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_same_bits(
            compiled(**inputs, state=states[0]), causal_conv1d(**inputs, state=states[1])
        )
    assert_same_bits(*states)


def assert_matches_the_reference(inputs, device, **options):
    upstream = normal(inputs["x"].shape, 5, dtype=inputs["x"].dtype)
    expected = with_gradients(inputs, upstream, backend="reference", **options)
    assert_same_bits(with_gradients(on(device, inputs), upstream.to(device), **options), expected)


def test_more_tiles_than_partial_sums(kernels, device):
    assert_matches_the_reference(sample((17, 1, 3), 2, FP32), device, activation=None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "form"),
    [
        pytest.param((3, 261, 520), {}, marks=pytest.mark.sanitize),
        pytest.param((70, 9, 2056), {"weight_dtype": FP32}, marks=pytest.mark.sanitize),
        ((2, 1101, 8200), {"bias": False}),  # enough work for the widest tiles
        ((20, 130, 4096), {"dtype": FP16, "width": 3}),
        ((20, 130, 4096), {"dtype": FP32}),
        ((70_000, 4, 3), {}),
    ],
    ids=str,
)
def test_the_kernels_on_larger_shapes(shape, form, kernels, device):
    inputs = on(device, sample(shape, **form))
    assert_matches = partial(_assert_matches_the_gpus_reference, inputs["x"].flip(1))
    assert_matches(inputs)
    tokens = shape[0] * shape[1]
    offsets = [0, 1, 1, 3, 127, 128, 129, 256, 259, tokens // 2, tokens - 5]
    packed = {"x": inputs["x"].flatten(0, 1), "cu_seqlens": torch.tensor(offsets, device=device)}
    assert_matches(inputs | packed)


def _assert_matches_the_gpus_reference(upstream, inputs):
    upstream = upstream.view(inputs["x"].shape)
    expected = with_gradients(inputs, upstream, backend="reference")
    assert_same_bits(with_gradients(inputs, upstream), expected)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_a_bad_slot_or_offset_gives_nan_and_touches_no_slot(backend, device):
    inputs, state = on(device, sample((12, 8))), torch.ones(2, 8, 3, dtype=BF16, device=device)
    good = causal_conv1d(**inputs | {"x": inputs["x"][None, :5]}, state=state.clone())[0]
    for offsets, slots in (([0, 5, 12], [0, 2]), ([0, 5, 12], [0, 2**32]), ([0, 5, 2**40], [0, 1])):
        marks = on(device, {"cu_seqlens": torch.tensor(offsets), "slots": torch.tensor(slots)})
        output = causal_conv1d(**inputs, **marks, state=state.fill_(1))
        assert_same_bits(output[:5], good)
        assert output[5:].isnan().all()
        assert state[1].eq(1).all()
        with pytest.raises(ValueError, match=r"^(slots|cu_seqlens) must"):
            causal_conv1d(**inputs, **marks, state=state, validate=True)
    results = with_gradients(inputs, inputs["x"], cu_seqlens=marks["cu_seqlens"])
    assert results["x"].isnan().all(1).tolist() == [False] * 5 + [True] * 7


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
def test_decode_on_the_fast_path_and_in_a_graph(captured, kernels, device):
    inputs = on(device, sample((2, 8, 16)))
    trained, x = causal_conv1d(**inputs), inputs.pop("x")
    token, state = x[:, :1].clone(), torch.zeros(4, 3, 16, dtype=BF16, device=device).mT
    slots, output = torch.full((2,), -1, device=device), torch.empty_like(token)
    step = partial(causal_conv1d, token, **inputs, state=state, slots=slots, out=output)
    step()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    slots.copy_(torch.tensor([3, 0]))
    for t in range(8):
        token.copy_(x[:, t, None])
        step()
        assert_same_bits(output, trained[:, t, None])


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(kernels, device):
    inputs = on(device, sample((1, 1, 16384)))
    x = torch.randn(1, 132_000, 16384, dtype=BF16, device=device)
    whole, last = (with_gradients(inputs | {"x": part}, part, ["x"]) for part in (x, x[:, -60:]))
    assert_same_bits(*({name: y[:, -50:] for name, y in each.items()} for each in (whole, last)))

    state = x.view(-1, 3, 16384).mT  # its last slot is past 2^31 too
    own, inputs = state[-1:].clone(), inputs | {"x": last["output"][:, :2]}
    served = causal_conv1d(
        **inputs, state=state, slots=torch.tensor([len(state) - 1], device=device)
    )
    assert_same_bits([served, state[-1:]], [causal_conv1d(**inputs, state=own), own])
