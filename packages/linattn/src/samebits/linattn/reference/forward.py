"""The recurrence, with and without a cache. States are `[N, HV, V, K]`."""

import torch
from torch import Tensor

from samebits.core.numerics.reference import tree_sum
from samebits.linattn.calls import (
    Append,
    Appended,
    Attend,
    Attended,
    AttendGrad,
    Call,
    slot_count,
    state_dtype,
    state_shape,
)
from samebits.linattn.contract import PADDING_SLOT
from samebits.linattn.reference.features import Features, exp, features_of
from samebits.linattn.reference.sequences import Sequences


class Recurrence:
    """Its tokens and states are in the order of `Sequences`."""

    def __init__(self, call: Call) -> None:
        self.sequences = Sequences(call)
        self.x = x = Features._make(map(self.sequences.by_position, features_of(call)))
        self.query, self.decay = x.q * call.scale, exp(x.g)
        self.eraser, self.value = x.b * x.k, x.w * x.v

    def step(self, at: int, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """S', u and the next S, of the sequences that have a token at this position."""
        rows = self.sequences.rows(at)
        decayed = state[: self.sequences.batch_sizes[at]] * self.decay[rows, :, None]
        update = self.value[rows] - tree_sum(decayed * self.eraser[rows, :, None])
        return decayed, update, decayed + update[..., None] * self.x.k[rows, :, None]

    def run(self, state: Tensor, every: int = 0) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The output, the unsorted final states, and the states before every nth token."""
        sequences, kept = self.sequences, []
        output, final = torch.empty_like(self.x.v), state.clone()
        for at in range(sequences.longest):
            rows, (size, continuing) = sequences.rows(at), sequences.batch_sizes[at : at + 2]
            if every and at % every == 0:
                kept.append(state[:size])
            state = self.step(at, state)[2]
            output[rows] = tree_sum(state * self.query[rows, :, None])
            if continuing < size:
                final[continuing:size] = state[continuing:]
        return output, sequences.unsorted(final), kept


def first_state(call: Attend | AttendGrad, sequences: Sequences) -> Tensor:
    dtype = state_dtype(call.q.dtype)
    if call.initial_state is None:
        return call.q.new_zeros((sequences.count, *state_shape(call)), dtype=dtype)
    return call.initial_state[sequences.order].to(dtype)


def attend(call: Attend, out: Attended) -> None:
    recurrence = Recurrence(call)
    sequences, every = recurrence.sequences, call.checkpoint_every
    output, state, kept = recurrence.run(first_state(call, sequences), every)
    out.output.copy_(sequences.by_sequence(output))
    if out.final_state is not None:
        out.final_state.copy_(state if sequences.padding == 0 else state * torch.nan)
    if out.checkpoint_states is not None and out.checkpoint_offsets is not None:
        counts = [-(-length // every) for length in sequences.lengths]
        out.checkpoint_offsets.copy_(sequences.offsets(counts))
        firsts = out.checkpoint_offsets[sequences.order]
        for nth, states in enumerate(kept):
            out.checkpoint_states.index_copy_(0, firsts[: len(states)] + nth, states)


def append(call: Append, out: Appended) -> None:
    recurrence = Recurrence(call)
    sequences = recurrence.sequences
    rows = torch.arange(sequences.count, device=call.q.device)
    slots = rows if call.slots is None else call.slots
    usable = (slots >= 0) & (slots < slot_count(call)) & (sequences.padding == 0)
    index, counts = slots.long().where(usable, 0), sequences.offsets(sequences.lengths).diff()
    output, state, _ = recurrence.run(call.states[index[sequences.order]])
    usable_states = usable[:, None, None, None]
    if sequences.longest:
        # Dropping a skipped sequence would wait for the GPU, so it repeats a usable one's write.
        # If there is none, slot 0 is given what it already holds.
        writer = rows.where(usable, usable.int().argmax())
        written = state.where(usable_states, call.states[0])
        call.states.index_copy_(0, index[writer], written[writer])
        call.lengths.index_add_(0, index[writer], counts * usable)

    filler = torch.where(slots == PADDING_SLOT, sequences.padding, torch.nan)[:, None, None, None]
    owners = sequences.owners()
    output = output.where(usable_states[owners, 0], filler[owners, 0])
    out.output.copy_(sequences.by_sequence(output))
    if out.final_state is not None:
        out.final_state.copy_(state.where(usable_states, filler))
