"""`inplace_backward` where something else reads the logits, unseen by autograd's version check."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from samebits.core.testing import assert_same_bits, integers, normal
from samebits.logprob import log_softmax, partial_stats, selected_logprob


def under(context):
    def call(function, x):
        with context():
            return function(x)

    return call


SAVERS = {
    "plain": under(nullcontext),
    "hooks that detach": under(lambda: saved_tensors_hooks(torch.Tensor.detach, lambda x: x)),
    "hooks that keep": under(lambda: saved_tensors_hooks(lambda x: x, lambda x: x)),
    "offloading": under(save_on_cpu),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant checkpoint": partial(checkpoint, use_reentrant=True),
    "checkpoint of a closure": lambda f, x: checkpoint(lambda: f(x), use_reentrant=False),
}
each_saver = pytest.mark.parametrize("saver", SAVERS.values(), ids=SAVERS)


def selected(logits, inplace):
    targets = integers((3,), 1, high=30).to(logits.device)
    return selected_logprob(logits, targets, inplace_backward=inplace).sum()


def whole_rows(logits, inplace):
    return log_softmax(logits, inplace_backward=inplace)[:, 0].sum()


def shard(logits, inplace):
    targets = integers((3,), 1, high=30).to(logits.device)
    part = partial_stats(logits, targets, vocab_offset=0, inplace_backward=inplace)
    return part.merge([part.message]).logprob.sum()


def penalty(logits):
    return logits.square().sum()


def gradient(loss, inplace, device):
    leaf = normal((3, 40), 0).to(device).requires_grad_()
    loss(leaf, inplace).backward()
    return leaf.grad


def assert_inplace_changes_nothing(loss, device):
    assert_same_bits(gradient(loss, True, device), gradient(loss, False, device))


@each_saver
@pytest.mark.parametrize("around", ["both", "ours", "the other"])
@pytest.mark.parametrize("score", [selected, whole_rows, shard])
def test_another_loss_on_the_logits(score, around, saver, device):
    savers = dict.fromkeys(["both", "ours", "the other"], SAVERS["plain"]) | {around: saver}

    def loss(leaf, inplace):
        def both(x):
            logits = x * 2
            other = savers["the other"](penalty, logits)
            return other + savers["ours"](partial(score, inplace=inplace), logits)

        return savers["both"](both, leaf)

    assert_inplace_changes_nothing(loss, device)


@each_saver
def test_another_loss_on_the_base_of_a_view(saver, device):
    def loss(leaf, inplace):
        logits = leaf * 2
        return saver(penalty, logits) + selected(logits[:, 5:], inplace)

    assert_inplace_changes_nothing(loss, device)


@pytest.mark.parametrize("saver", ["hooks that detach", "checkpoint"])
def test_a_producer_that_saves_the_logits(saver, device):
    def loss(leaf, inplace):
        return SAVERS[saver](lambda x: selected(x.tanh(), inplace), leaf)

    assert_inplace_changes_nothing(loss, device)


@each_saver
@pytest.mark.parametrize("second", [lambda x, inplace: penalty(x), selected])
@pytest.mark.parametrize("make", [lambda x: x, lambda x: x * 2, lambda x: (x * 2)[:, 5:]])
def test_a_second_pass_is_right_or_raises(make, second, saver, device):
    def two_passes(leaf, inplace):
        logits = make(leaf)
        later = saver(partial(second, inplace=inplace), logits)
        selected(logits, inplace).backward(retain_graph=True)
        return later

    expected = gradient(two_passes, False, device)
    try:
        outcome = gradient(two_passes, True, device)
    except RuntimeError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert "inplace" in outcome
    else:
        assert_same_bits(outcome, expected)


def test_a_second_pass_by_autograd_grad_raises_and_a_new_call_does_not(device):
    leaf = normal((3, 40), 0).to(device).requires_grad_()
    later = SAVERS["hooks that keep"](partial(selected, inplace=False), leaf)
    torch.autograd.grad(selected(leaf, True), leaf)
    with pytest.raises(RuntimeError, match="inplace_backward wrote"):
        torch.autograd.grad(later, leaf)
    assert torch.autograd.grad(selected(leaf, False), leaf)[0].isfinite().all()


@pytest.mark.parametrize("saver", ["hooks that detach", "hooks that keep", "checkpoint"])
def test_backward_twice_under_hooks(saver, device):
    def twice(leaf, inplace):
        loss = SAVERS[saver](lambda x: selected(x * 2, inplace), leaf)
        loss.backward(retain_graph=True)
        return loss

    assert_inplace_changes_nothing(twice, device)


def test_a_buffer_is_overwritten_again_once_it_is_refilled(device):
    logits, losses = normal((3, 40), 0).to(device).requires_grad_(), []
    expected = gradient(selected, False, device)
    for inplace in (True, True, False):
        logits.grad = None
        logits.detach().copy_(normal((3, 40), 0))
        losses.append(selected(logits, inplace))
        losses[-1].backward()
        assert_same_bits(logits.grad, expected)
        assert torch.equal(logits, expected) == inplace
