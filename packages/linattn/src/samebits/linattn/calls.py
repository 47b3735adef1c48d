"""What every backend implements: `attend`, `attend_backward` and `append`, each `(call, out)`.

Token tensors are `[B, T, heads, ...]` with any strides. All others but a cache's pools are
contiguous.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import contiguous_like
from samebits.linattn.contract import CHUNK


class Attend(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor  # one a head, or one a key channel
    b: Tensor  # beta, unless there is a w
    w: Tensor | None
    cu_seqlens: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    scale: float
    normalize: bool  # q and k
    gate: str  # "log": g is the gate itself; else "softplus" or "sigmoid"
    lower_bound: float  # of the "sigmoid" gate
    beta_range: float  # beta is this times sigmoid(b); 0 takes b as it is
    initial_state: Tensor | None
    with_final_state: bool
    checkpoint_every: int  # 0 for none
    save_states: bool
    validate: bool


class Attended(NamedTuple):
    output: Tensor
    final_state: Tensor | None
    checkpoint_states: Tensor | None
    checkpoint_offsets: Tensor | None
    # Room for a backend to keep each chunk's first state and its rows of u for its backward.
    saved_states: Tensor | None
    saved_updates: Tensor | None


class AttendGrad(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    b: Tensor
    w: Tensor | None
    cu_seqlens: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    scale: float
    normalize: bool
    gate: str
    lower_bound: float
    beta_range: float
    initial_state: Tensor | None
    saved_states: Tensor | None
    saved_updates: Tensor | None
    grad_output: Tensor
    grad_final_state: Tensor | None


class InputGrads(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    b: Tensor
    w: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    initial_state: Tensor | None


class Append(NamedTuple):
    """The one call that writes to its arguments: those from `states` on."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    b: Tensor
    w: Tensor | None
    cu_seqlens: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    scale: float
    normalize: bool
    gate: str
    lower_bound: float
    beta_range: float
    slots: Tensor | None  # None gives sequence i slot i
    with_final_state: bool
    validate: bool
    # Each pool has its own stride between slots, and is contiguous within one.
    states: Tensor  # [slots, HV, V, K]
    lengths: Tensor  # the tokens appended since a reset or a load
    # The open chunk, `[slots, CHUNK, heads, ...]`, of which `lengths % CHUNK` rows count. What
    # a row holds is the backend's choice. The reference has none: its states are always current.
    held_k: Tensor | None
    held_v: Tensor | None
    held_g: Tensor | None
    held_b: Tensor | None
    held_w: Tensor | None


class Appended(NamedTuple):
    output: Tensor
    final_state: Tensor | None


Call = Attend | AttendGrad | Append
SHARED_FIELDS = Attend._fields[: Attend._fields.index("initial_state")]  # every call opens so
CACHE_FIELDS = Append._fields[Append._fields.index("states") :]


def sequence_count(call: Call) -> int:
    return call.q.shape[0] if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1


def slot_count(call: Append) -> int:
    return call.states.shape[0]


def state_shape(call: Call) -> tuple[int, int, int]:
    return call.v.shape[2], call.v.shape[3], call.k.shape[3]


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def most_chunks(call: Call) -> int:
    """A bound on the chunks of a call without a cache, from its shapes alone."""
    batch, tokens = call.q.shape[:2]
    if call.cu_seqlens is None:
        return batch * ((tokens + CHUNK - 1) // CHUNK)
    return (tokens + sequence_count(call) * (CHUNK - 1)) // CHUNK


def allocate_attended(call: Attend, *given: Tensor) -> Attended:
    states = offsets = saved_states = saved_updates = None
    if call.checkpoint_every:
        tokens, sequences = call.q.shape[0] * call.q.shape[1], sequence_count(call)
        states = _new_states(call, tokens // call.checkpoint_every + sequences).zero_()
        offsets = call.q.new_empty(sequences + 1, dtype=torch.int64)
    if call.save_states:
        heads, value_dim, key_dim = state_shape(call)
        saved_states = call.q.new_empty((most_chunks(call), heads, value_dim, key_dim))
        saved_updates = call.q.new_empty((most_chunks(call), heads, CHUNK, value_dim))
    final_state = _new_states(call, sequence_count(call)) if call.with_final_state else None
    output = _output(call, *given)
    return Attended(output, final_state, states, offsets, saved_states, saved_updates)


def allocate_input_grads(call: AttendGrad) -> InputGrads:
    inputs = [getattr(call, name) for name in InputGrads._fields]
    return InputGrads._make([None if x is None else contiguous_like(x) for x in inputs])


def allocate_appended(call: Append, *given: Tensor) -> Appended:
    final_state = _new_states(call, sequence_count(call)) if call.with_final_state else None
    return Appended(_output(call, *given), final_state)


def _output(call: Call, given: Tensor | None = None) -> Tensor:
    return contiguous_like(call.v) if given is None else given.view(call.v.shape)


def _new_states(call: Call, count: int) -> Tensor:
    return call.q.new_empty((count, *state_shape(call)), dtype=state_dtype(call.q.dtype))
