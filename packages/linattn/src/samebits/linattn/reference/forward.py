"""The recurrence, with and without a cache. States are `[N, HV, V, K]`."""

from collections.abc import Iterator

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
    def __init__(self, call: Call) -> None:
        self.sequences = Sequences(call)
        self.x = x = Features._make(map(self.sequences.spread, features_of(call)))
        self.query, self.decay = x.q * call.scale, exp(x.g)
        self.eraser, self.value = x.b * x.k, x.w * x.v

    def step(self, at: int, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """S', u and the next S."""
        decayed = state * self.decay[:, at, :, None]
        update = self.value[:, at] - tree_sum(decayed * self.eraser[:, at, :, None])
        written = decayed + update[..., None] * self.x.k[:, at, :, None]
        return decayed, update, self.sequences.choose(at, written, state)

    def states(self, state: Tensor) -> Iterator[Tensor]:
        """The state before each token, and after the last."""
        yield state
        for at in range(self.sequences.longest):
            state = self.step(at, state)[2]
            yield state

    def run(self, state: Tensor, every: int = 0) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The spread output, the final state, and the state before every nth token."""
        output, kept, states = torch.empty_like(self.x.v), [], self.states(state)
        for at, state in enumerate(states):
            if at:
                output[:, at - 1] = tree_sum(state * self.query[:, at - 1, :, None])
            if every and at % every == 0 and at < self.sequences.longest:
                kept.append(state)
        return output, state, kept


def first_state(call: Attend | AttendGrad, count: int) -> Tensor:
    dtype = state_dtype(call.q.dtype)
    if call.initial_state is None:
        return call.q.new_zeros((count, *state_shape(call)), dtype=dtype)
    return call.initial_state.to(dtype)


def attend(call: Attend, out: Attended) -> None:
    recurrence = Recurrence(call)
    sequences, every = recurrence.sequences, call.checkpoint_every
    output, state, kept = recurrence.run(first_state(call, sequences.count), every)
    out.output.copy_(sequences.collect(output))
    if out.final_state is not None:
        out.final_state.copy_(state if sequences.padding == 0 else state * torch.nan)
    if out.checkpoint_states is not None and out.checkpoint_offsets is not None:
        counts = [-(-length // every) for length in sequences.lengths]
        out.checkpoint_offsets.copy_(sequences.offsets(counts))
        if kept:
            states = torch.stack(kept, 1)
            used = states[sequences.within(counts)] if sequences.packed else states.flatten(0, 1)
            out.checkpoint_states[: len(used)] = used


def append(call: Append, out: Appended) -> None:
    recurrence, spare = Recurrence(call), slot_count(call)
    sequences = recurrence.sequences
    slots = (
        torch.arange(sequences.count, device=call.q.device) if call.slots is None else call.slots
    )
    usable = (slots >= 0) & (slots < spare) & (sequences.padding == 0)
    index = slots.long().where(usable, spare)
    output, state, _ = recurrence.run(call.states[index])
    if sequences.longest:
        call.states.index_copy_(0, index, state)
        call.lengths.index_add_(0, index, sequences.offsets(sequences.lengths).diff())

    usable = usable[:, None, None, None]
    filler = torch.where(slots == PADDING_SLOT, sequences.padding, torch.nan)[:, None, None, None]
    out.output.copy_(sequences.collect(output.where(usable, filler)))
    if out.final_state is not None:
        out.final_state.copy_(state.where(usable, filler))
