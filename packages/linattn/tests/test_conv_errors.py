"""Bad input to the convolution gets an error that names the argument, and changes no state."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from samebits.linattn import causal_conv1d

X, WEIGHT, ZEROS = torch.ones(2, 5, 8), torch.ones(8, 4), torch.zeros
PACKED = {"x": X.flatten(0, 1)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0]}, ValueError, r"x must be \[B, T, C\], or \[T, C\] with cu_seqlens"),
        ({"x": X.mT}, ValueError, r"weight must be \[C, W\], with x's 5 channels"),
        ({"weight": WEIGHT[:, None]}, ValueError, r"weight must be .* got \[8, 1, 4\]"),
        ({"weight": ZEROS(8, 5)}, ValueError, "weight must be .* W from 2 to 4"),
        ({"weight": ZEROS(8, 1)}, ValueError, "weight must be .* W from 2 to 4"),
        ({"weight": WEIGHT.half()}, TypeError, "weight must have the dtype of x"),
        ({"bias": ZEROS(7)}, ValueError, r"bias must have shape \[8\], got \[7\]"),
        ({"bias": ZEROS(8).half()}, TypeError, "bias must have the dtype of weight"),
        ({"activation": "gelu"}, ValueError, "activation must be 'silu', 'swish' or None"),
        ({"cu_seqlens": torch.tensor([0, 5])}, ValueError, r"with cu_seqlens, x must be \[1, T"),
        (PACKED | {"cu_seqlens": ZEROS(2)}, TypeError, "cu_seqlens must have dtype"),
        (PACKED | {"cu_seqlens": torch.tensor([0, 11])}, ValueError, "cu_seqlens must end at"),
        (PACKED | {"cu_seqlens": torch.tensor([0, 6, 5])}, ValueError, "cu_seqlens must never"),
        ({"state": ZEROS(2, 3, 8)}, ValueError, r"state must be \[slots, 8, 3 or 4\].* state\.mT"),
        ({"state": ZEROS(1, 8, 3)}, ValueError, "state must have a slot for each of the 2"),
        ({"state": ZEROS(2, 8, 3).half()}, TypeError, "state must have the dtype of x"),
        ({"state": ZEROS(8, 3).expand(2, 8, 3)}, ValueError, "state overlaps itself"),
        ({"state": ZEROS(2, 8, 3, requires_grad=True)}, ValueError, "state is written in place"),
        ({"state": torch._neg_view(ZEROS(2, 8, 3))}, ValueError, "state .* lazily negated view"),
        ({"state": None, "slots": torch.arange(2)}, ValueError, "slots needs a state"),
        ({"slots": torch.arange(3)}, ValueError, r"slots must have shape \[2\]"),
        ({"slots": torch.tensor([0, 2])}, ValueError, r"slots must be in \[0, 2\), or -1"),
        ({"slots": torch.tensor([1, 1])}, ValueError, "slots must be distinct"),
        ({"has_initial_state": ZEROS(2)}, TypeError, "has_initial_state must have dtype"),
    ],
)
def test_bad_arguments(changes, error, message):
    state = ZEROS(2, 8, 3)
    with pytest.raises(error, match=f"^{message}"):
        causal_conv1d(**{"x": X, "weight": WEIGHT, "state": state} | changes)
    assert not state.any()


def test_a_call_with_a_state_takes_parameters_and_refuses_backward():
    output = causal_conv1d(X, torch.nn.Parameter(WEIGHT), state=ZEROS(2, 8, 3))
    with pytest.raises(RuntimeError, match="cached_causal_conv1d has no gradient"):
        output.sum().backward()


def test_checkpointing_cannot_advance_a_state_twice():
    state, scale = ZEROS(2, 8, 3), torch.ones((), requires_grad=True)
    output = checkpoint(
        lambda scale: scale * causal_conv1d(X[:, :1], WEIGHT, state=state),
        scale,
        use_reentrant=False,
    )
    with pytest.raises(RuntimeError, match="state can't be changed during a backward pass"):
        output.sum().backward()
    assert state[0, 0].tolist() == [0, 0, 1]
