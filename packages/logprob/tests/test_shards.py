"""Vocabulary shards, merged in one process. test_groups.py has real ranks."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.core import use_backend
from samebits.core.suite import Case
from samebits.core.testing import assert_same_bits, integers, normal
from samebits.logprob import partial_stats, selected_logprob, token_stats
from samebits.logprob.cases import SUITE
from samebits.logprob.shards.cases import in_shards

QWEN = 151936
LOGITS = normal((2, 100), 1)
TARGETS = torch.tensor([3, 70])


def assert_shards_match_the_whole(inputs, cuts, device):
    whole = Case("whole", token_stats, lambda: inputs, differentiable=("logits",))
    results = whole.evaluate(whole.inputs_on(device) | {"cuts": cuts}, in_shards)
    with use_backend("reference"):
        assert_same_bits(results, whole.evaluate(whole.inputs_on(device)))


@st.composite
def cut_calls(draw):
    width, seed = draw(st.integers(1, 200) | st.integers(1, 6000)), draw(st.integers(0, 2**20))
    near = draw(st.integers(0, width))  # several cuts in one group
    cut = st.integers(0, width) | st.integers(max(near - 9, 0), min(near + 9, width))
    cuts = sorted(draw(st.lists(cut | cut.map(lambda at: at // 32 * 32), max_size=4)))
    spread = draw(st.sampled_from([0.0, 12.0, 40.0, 1e7]))
    heights = normal((1, width // 32 + 1), seed, std=spread).repeat_interleave(32, 1)[:, :width]
    logits = normal((1, width), seed + 1, std=2.0) + heights
    logits[integers((1, width), seed + 2, high=30) == 0] = -math.inf
    vocab_size = draw(st.none() | st.integers(1, width))
    inputs = {
        "logits": logits.bfloat16(),
        "targets": integers((1, draw(st.sampled_from([1, 35]))), seed, high=vocab_size or width),
        "vocab_size": vocab_size,
        "ignore_index": draw(st.sampled_from([-100, 0, -1])),
        "temperature": 0.7,
    }
    return inputs, cuts


@settings(max_examples=15)
@given(call=cut_calls())
def test_any_cuts_give_the_unsharded_bits(call, backend, device):
    assert_shards_match_the_whole(*call, device)


@pytest.mark.parametrize("name", ["masked", "huge", "not finite"])
def test_special_values_survive_a_cut(name, backend, device):
    assert_shards_match_the_whole(SUITE.case(name).inputs(), [41], device)


def test_another_shards_target_is_not_taken_for_ignore_index(backend, device):
    """Counted from the second shard, target 20 is -100."""
    inputs = {"logits": normal((1, 200), 2), "targets": torch.tensor([20])}
    assert_shards_match_the_whole(inputs, [120], device)


@pytest.mark.parametrize("shards", [8, pytest.param(70, marks=pytest.mark.gpu)])
def test_shards_narrower_than_a_group(shards, backend, device):
    inputs = {"logits": LOGITS[:1], "targets": TARGETS[:1]}
    assert_shards_match_the_whole(inputs, list(range(28, 27 + shards)), device)


@pytest.mark.parametrize("name", ["every option bf16", "not finite"])
def test_a_message_is_the_same_from_every_backend(name, kernels, device):
    inputs = SUITE.case(name).inputs_on(device)
    inputs["logits"] = inputs["logits"][..., 5:90]
    expected = partial_stats(**inputs, vocab_offset=5, backend="reference").message
    assert_same_bits(partial_stats(**inputs, vocab_offset=5).message, expected)


@pytest.mark.sanitize
def test_backward_may_overwrite_a_shard(backend, device):
    logits = LOGITS.to(device).requires_grad_()
    (expected,) = torch.autograd.grad(selected_logprob(logits, TARGETS.to(device)).sum(), logits)
    shard = logits[:, 40:].detach().clone().requires_grad_()
    first = partial_stats(logits[:, :40], TARGETS.to(device), vocab_offset=0)
    second = partial_stats(shard, TARGETS.to(device), vocab_offset=40, inplace_backward=True)
    stats = second.merge(torch.stack([first.message, second.message]))
    (grad,) = torch.autograd.grad(stats.logprob.sum(), shard)
    assert grad.data_ptr() == shard.data_ptr()
    assert_same_bits(grad, expected[:, 40:])


def two_shards(device="cpu", second_offset=40, targets=TARGETS, **options):
    logits, targets = LOGITS.to(device), targets.to(device)
    first = partial_stats(logits[:, :40], targets, vocab_offset=0, **options)
    second = partial_stats(logits[:, 40:], targets, vocab_offset=second_offset, **options)
    return first, [first.message, second.message]


MISTAKES = [
    ({"second_offset": 41}, r"shards must cover .* got \[range\(0, 40\), range\(41, 101\)\]"),
    ({"vocab_size": 101}, "shards must cover the ids from 0 to 101"),
    ({"targets": TARGETS * 0 + 100}, r"targets must be in \[0, 100\)"),
    ({"temperature": torch.zeros(2)}, "temperature must be between"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_a_mistake_raises_at_the_merge(mistake, message):
    first, messages = two_shards(**mistake)
    with pytest.raises(ValueError, match=message):
        first.merge(messages)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("mistake", [mistake for mistake, _ in MISTAKES])
def test_unvalidated_it_makes_the_rows_nan(mistake, backend, device):
    mistake = {key: x.to(device) if torch.is_tensor(x) else x for key, x in mistake.items()}
    first, messages = two_shards(device, **mistake)
    assert first.merge(messages).logprob.isnan().all()


def test_bad_arguments():
    first, messages = two_shards()
    with pytest.raises(ValueError, match="shards must cover"):
        first.merge(messages[::-1])
    for wrong in ([], messages[0], [messages[0], messages[1][:1]]):
        with pytest.raises(ValueError, match=r"messages must each be \[2, 48\]"):
            first.merge(wrong)
    with pytest.raises(TypeError, match=r"messages must have dtype torch\.int64"):
        first.merge([message.int() for message in messages])
    with pytest.raises(TypeError, match="vocab_offset must be an integer"):
        partial_stats(LOGITS, TARGETS, vocab_offset=None)
    with pytest.raises(ValueError, match="vocab_offset must be between 0 and 8388508"):
        partial_stats(LOGITS, TARGETS, vocab_offset=2**23)
    with pytest.raises(ValueError, match="vocab_offset needs a group"):
        selected_logprob(LOGITS, TARGETS, vocab_offset=0)
    with pytest.raises(TypeError, match=r"group must be a ProcessGroup .* got str"):
        selected_logprob(LOGITS, TARGETS, group="world")


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "shards"), [(1, 2), (8, 8), (600, 1), (600, 8)])
def test_real_sizes(rows, shards, kernels, device):
    torch.manual_seed(rows)
    logits = torch.randn(rows, QWEN, device=device).mul(3).bfloat16().requires_grad_()
    inputs = {"logits": logits, "targets": torch.randint(QWEN, (rows,), device=device)}
    cuts = range(QWEN // shards, QWEN, QWEN // shards)
    case = Case("real", token_stats, dict, differentiable=("logits",))
    assert_same_bits(case.evaluate(inputs | {"cuts": cuts}, in_shards), case.evaluate(inputs))


def test_a_merge_without_the_shards_own_message_raises():
    logits, targets = normal((2, 80), 1), torch.tensor([3, 5])
    first, second = (
        partial_stats(logits[:, at : at + 40], targets, vocab_offset=at) for at in (0, 40)
    )
    with pytest.raises(ValueError, match="messages must include this shard's own"):
        second.merge([first.message])


def tensor_arguments():
    logits, targets = normal((2, 80), 1).requires_grad_() * 1, torch.tensor([3, 5])
    per_row = {"mask": torch.tensor([True, True]), "temperature": torch.tensor([0.7, 1.3])}
    return {"logits": logits, "targets": targets, **per_row}


def merged_alone(part):
    return part.merge([part.message]).logprob


def change_and_merge(arguments, name, merge=merged_alone):
    part = partial_stats(**arguments, vocab_offset=0)
    arguments[name].detach()[0] = 0
    return merge(part)


@pytest.mark.parametrize("name", ["logits", "targets", "mask", "temperature"])
def test_a_tensor_changed_before_the_merge(name):
    with pytest.raises(RuntimeError, match=f"{name} was changed in place between"):
        change_and_merge(tensor_arguments(), name)
    with torch.inference_mode():  # whose tensors don't count their changes
        expected = selected_logprob(**tensor_arguments())
        assert_same_bits(change_and_merge(tensor_arguments(), name), expected)


def test_logits_changed_before_a_compiled_merge():
    compiled = torch.compile(merged_alone, backend="aot_eager")
    part = partial_stats(**tensor_arguments(), vocab_offset=0)
    assert_same_bits(compiled(part), merged_alone(part))
    with pytest.raises(RuntimeError, match="logits was changed in place between"):
        change_and_merge(tensor_arguments(), "logits", compiled)


def test_logits_changed_within_a_compiled_graph_keep_the_gradient_of_those_that_were_read():
    def score(leaf):
        logits = leaf * 1
        part = partial_stats(logits, TARGETS, vocab_offset=0)
        logits.mul_(2)
        return merged_alone(part)

    leaf = normal((2, 100), 1).requires_grad_()
    compiled = torch.compile(score, backend="aot_eager", fullgraph=True)
    results = compiled(leaf), selected_logprob(leaf, TARGETS)
    assert_same_bits(*(torch.autograd.grad(result.sum(), leaf) for result in results))
