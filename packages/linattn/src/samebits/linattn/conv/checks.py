"""Checks `causal_conv1d`'s arguments."""

from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    INDICES,
    check_choice,
    check_flag,
    check_mutable,
    check_plain_tensor,
    check_same_dtype,
    check_shape,
)
from samebits.core.layout import overlaps_itself
from samebits.core.offsets import check_offset_values, check_offsets
from samebits.linattn.checks import check_slot_values
from samebits.linattn.conv.calls import Convolve, sequence_count
from samebits.linattn.conv.contract import MOST_TAPS, MOST_TOKENS


def checked_call(
    x: Any,
    weight: Any,
    bias: Any,
    activation: Any,
    cu_seqlens: Any,
    state: Any,
    slots: Any,
    has_initial_state: Any,
    validate: Any,
) -> Convolve:
    check_plain_tensor("x", x, FLOATS)
    _check_sequences(x, cu_seqlens)
    channels = x.shape[-1]
    check_plain_tensor("weight", weight, FLOATS, x.device)
    check_same_dtype("weight", weight, "x", x, or_float32=True)
    if weight.ndim != 2 or weight.shape[0] != channels or not 2 <= weight.shape[1] <= MOST_TAPS:
        raise ValueError(
            f"weight must be [C, W], with x's {channels} channels and W from 2 to {MOST_TAPS}; "
            f"got {list(weight.shape)}"
        )
    if bias is not None:
        check_plain_tensor("bias", bias, FLOATS, x.device)
        check_same_dtype("bias", bias, "weight", weight)
        check_shape("bias", bias, (channels,))
    check_choice("activation", activation, ("silu", "swish", None))
    silu, validate = activation is not None, check_flag("validate", validate)
    call = Convolve(x, weight, bias, cu_seqlens, silu, state, slots, has_initial_state, validate)
    _check_state(call)
    return call


def check_values(call: Convolve) -> None:
    """Runs in compiled programs too. A GPU's tensors are read only on request, as that waits."""
    if call.state is not None:
        _check_writable(call.state)
    if not (call.validate or call.x.is_cpu):
        return
    tokens = call.x.shape[-2]
    if call.cu_seqlens is not None:
        check_offset_values("cu_seqlens", call.cu_seqlens.tolist(), tokens, from_zero=True)
    if call.state is not None and call.slots is not None:
        check_slot_values("slots", call.slots.tolist(), len(call.state), distinct=True)


def _check_sequences(x: Tensor, cu_seqlens: Any) -> None:
    if x.ndim not in ((3,) if cu_seqlens is None else (2, 3)) or x.shape[-1] == 0:
        raise ValueError(
            "x must be [B, T, C], or [T, C] with cu_seqlens, with C at least 1; "
            f"got {list(x.shape)}"
        )
    if not torch.compiler.is_compiling() and x.shape[-2] > MOST_TOKENS:
        raise ValueError(f"x must have at most {MOST_TOKENS} tokens in a row, got {x.shape[-2]}")
    if cu_seqlens is None:
        return
    check_offsets("cu_seqlens", cu_seqlens, x.device)
    if x.ndim == 3 and x.shape[0] != 1:
        raise ValueError(f"with cu_seqlens, x must be [1, T, C], got {list(x.shape)}")


def _check_state(call: Convolve) -> None:
    state, device, sequences = call.state, call.x.device, sequence_count(call)
    for name, dtypes in (("slots", INDICES), ("has_initial_state", (torch.bool,))):
        if (value := getattr(call, name)) is not None:
            if state is None:
                raise ValueError(f"{name} needs a state, got None")
            check_plain_tensor(name, value, dtypes, device)
            check_shape(name, value, (sequences,))
    if state is None:
        return
    check_plain_tensor("state", state, FLOATS, device)
    check_same_dtype("state", state, "x", call.x)
    channels, width = call.weight.shape
    if state.shape[1:] not in ((channels, width - 1), (channels, width)) or state.shape[0] == 0:
        raise ValueError(
            f"state must be [slots, {channels}, {width - 1} or {width}], with at least one slot, "
            f"got {list(state.shape)}; pass state.mT for one that has its channels last"
        )
    if call.slots is None and state.shape[0] < sequences:
        raise ValueError(
            f"state must have a slot for each of the {sequences} sequences, got {state.shape[0]}"
        )
    check_mutable("state", state)


def _check_writable(state: Tensor) -> None:
    if overlaps_itself(state):
        raise ValueError(f"state overlaps itself: it has the strides {list(state.stride())}")
    if torch._C._current_graph_task_id() != -1:
        raise RuntimeError(
            "state can't be changed during a backward pass: activation checkpointing would repeat "
            "a change that the forward pass has made. Use it outside the checkpointed function"
        )
