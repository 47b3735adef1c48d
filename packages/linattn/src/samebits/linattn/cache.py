"""The pool of states that serving appends to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.core import BackendError
from samebits.core.arguments import check_choice, check_device, check_integer, check_tensor
from samebits.core.settings import requested_backend
from samebits.linattn.calls import (
    SHARED_FIELDS,
    Append,
    Attend,
    sequence_count,
    state_dtype,
)
from samebits.linattn.checks import DTYPES, INDICES, check_floats, check_slot_values
from samebits.linattn.contract import CHUNK, LINATTN, RULES
from samebits.linattn.steps import APPEND

Slots = Tensor | Sequence[int] | int
_FORM_NAMES = ("rule", "key_heads and key_dim", "value_heads and value_dim", "dtype", "device")


class StateCache:
    """Slots that each hold a sequence, for `gdn(..., cache=cache, slots=slots)` and its kin.

    However a sequence is cut into calls, its outputs have the bits of one call over all of it.
    Slots start empty. The backend is chosen here, as for a call of this shape, and then kept.

    The methods take slots as integers, or as a tensor on the cache's device, and skip slot -1.
    Given a GPU tensor they don't wait: a slot out of range is skipped too, and reads as NaN.
    """

    def __init__(
        self,
        rule: str,
        slots: int,
        *,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        dtype: torch.dtype,
        device: torch.device | str | int,
        backend: str | None = None,
    ) -> None:
        check_choice("rule", rule, RULES)
        check_choice("dtype", dtype, DTYPES)
        self.rule, self.dtype = rule, dtype
        self.slots = check_integer("slots", slots, 1, 2**31 - 1)
        self.key_heads = check_integer("key_heads", key_heads, 1, 2**15)
        self.value_heads = check_integer("value_heads", value_heads, 1, 2**15)
        self.key_dim = check_integer("key_dim", key_dim, 1, 2**15)
        self.value_dim = check_integer("value_dim", value_dim, 1, 2**15)
        if value_heads % key_heads:
            raise ValueError(
                f"value_heads must be a multiple of key_heads, {key_heads}, got {value_heads}"
            )
        self.device = torch.empty(0, device=check_device("device", device)).device
        keys, values = (self.key_heads, self.key_dim), (self.value_heads, self.value_dim)
        self._form = rule, keys, values, dtype, self.device
        choice = LINATTN.choose(self._no_tokens(0), self.device, requested_backend(backend))
        self.backend = choice.backend

        def pool(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            # The methods send padding to a spare slot, since dropping it would need a wait.
            return torch.zeros((self.slots + 1, *shape), dtype=dtype, device=self.device)

        with torch.inference_mode(False):  # so that the cache works in either mode
            self._states = pool((value_heads, value_dim, key_dim), state_dtype(dtype))
            self._lengths = pool((), torch.int64)
            self._held = [
                None if rows is None else pool((CHUNK, *rows.shape[2:]), rows.dtype)
                for rows in self._held_rows()
            ]
        self._pools = [self._states, self._lengths, *(x for x in self._held if x is not None)]

    @property
    def lengths(self) -> Tensor:
        """A copy of each slot's count of tokens since it was last reset or loaded."""
        return self._lengths[:-1].clone()

    @property
    def bytes_per_slot(self) -> int:
        return sum(pool[0].nbytes for pool in self._pools)

    def reset(self, slots: Slots | None = None) -> None:
        """Empties these slots, or all."""
        index = self._index("slots", range(self.slots) if slots is None else slots)
        self._states.index_fill_(0, index, 0)
        self._lengths.index_fill_(0, index, 0)

    def copy(self, source: Slots, target: Slots) -> None:
        """Makes each target continue exactly as its source would. One source may serve them all."""
        sources, targets = self._index("source", source), self._index("target", target, True)
        if len(sources) not in (1, len(targets)):
            raise ValueError(
                f"source must have one slot, or {len(targets)} as target has, got {len(sources)}"
            )
        sources = sources.expand_as(targets)
        targets = targets.where(sources < self.slots, self.slots)
        for pool in self._pools:
            pool.index_copy_(0, targets, pool.index_select(0, sources))

    def load(self, slots: Slots, states: Tensor) -> None:
        """Starts a sequence in each slot, as `initial_state=states` would: `[N, HV, V, K]`."""
        index = self._index("slots", slots, True)
        check_floats("states", states, (len(index), *self._states.shape[1:]), self._states)
        self._states.index_copy_(0, index, states.detach().to(self._states.dtype))
        self._lengths.index_fill_(0, index, 0)

    def read(self, slots: Slots | None = None) -> Tensor:
        """The final states of these slots' sequences, or of all: `[N, HV, V, K]`.

        A plain state continues a sequence exactly only from a multiple of `chunk_size` tokens.
        """
        chosen = None if slots is None else self._tensor("slots", slots, False)
        call = self._no_tokens(self.slots if chosen is None else len(chosen))
        states = APPEND[self.rule](self._appending(call, chosen), self.backend).final_state
        assert states is not None
        return states

    def __repr__(self) -> str:
        return (
            f"StateCache({self.rule!r}, {self.slots}, key_heads={self.key_heads}, "
            f"value_heads={self.value_heads}, key_dim={self.key_dim}, value_dim={self.value_dim}, "
            f"dtype={self.dtype}, device='{self.device}', backend={self.backend!r})"
        )

    def _held_rows(self) -> Sequence[Tensor | None]:
        """Tensors like the k, v, g, b and w that the backend holds for an open chunk."""
        _, k, v, g, b, w, *_ = self._no_tokens(0)
        if self.backend == "reference":
            return [None] * 5
        if self.backend == "cuda" and w is not None:
            return k, v, g, b.half(), None  # v is held multiplied by w
        return k, v, g, b, w

    def _no_tokens(self, sequences: int) -> Attend:
        """A call that this cache accepts, and that only asks for the final states."""

        def rows(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty((sequences, 0, *shape), dtype=dtype, device=self.device)

        k = rows(self.key_heads, self.key_dim, dtype=self.dtype)
        v = rows(self.value_heads, self.value_dim, dtype=self.dtype)
        per_head, per_key = rows(self.value_heads), rows(self.value_heads, self.key_dim)
        g = per_head if self.rule == "gdn" else per_key
        b, w = (per_key, v.float()) if self.rule == "gdn2" else (per_head, None)
        unfused = (1.0, False, "log", 0.0, 0.0)
        return Attend(k, k, v, g, b, w, None, None, None, *unfused, None, True, 0, False, False)

    def _appending(self, call: Attend, slots: Tensor | None) -> Append:
        own = slots, call.with_final_state, call.validate, self._states, self._lengths, *self._held
        return Append._make(call[: len(SHARED_FIELDS)] + own)

    def _tensor(self, name: str, slots: Any, distinct: bool) -> Tensor:
        if isinstance(slots, Tensor):
            check_tensor(name, slots, INDICES, self.device)
            if slots.ndim != 1:
                raise ValueError(f"{name} must have one dimension, got {list(slots.shape)}")
            return slots.contiguous()
        listed = slots if isinstance(slots, Sequence) else [slots]
        values = [check_integer(name, slot, -(2**63), 2**63 - 1) for slot in listed]
        check_slot_values(name, values, self.slots, distinct=distinct)
        on_host = torch.tensor(values, dtype=torch.int64, device="cpu")
        return on_host.to(self.device, non_blocking=True)

    def _index(self, name: str, slots: Slots, distinct: bool = False) -> Tensor:
        """Rows of the pools, with the spare one for every slot that is to be skipped."""
        index = self._tensor(name, slots, distinct).long()
        if index.is_cpu:
            check_slot_values(name, index.tolist(), self.slots, distinct=distinct)
        return index.where((index >= 0) & (index < self.slots), self.slots)


def checked_append(
    cache: StateCache, rule: str, call: Attend, slots: Slots | None, backend: str | None
) -> Append:
    """A checked call as one on this cache, if the two agree."""
    if not isinstance(cache, StateCache):
        raise TypeError(f"cache must be a StateCache, got {type(cache).__name__}")
    if call.initial_state is not None:
        raise ValueError("initial_state can't be given with a cache: start a slot with cache.load")
    if call.checkpoint_every:
        raise ValueError("checkpoint_every can't be given with a cache: use cache.read or copy")
    _, _, key_heads, key_dim = call.k.shape
    _, _, value_heads, value_dim = call.v.shape
    form = rule, (key_heads, key_dim), (value_heads, value_dim), call.q.dtype, call.q.device
    if form != cache._form:
        for name, got, kept in zip(_FORM_NAMES, form, cache._form, strict=True):
            if got != kept:
                raise ValueError(f"cache was made for {name} {kept}, and this call has {got}")
    if (named := requested_backend(backend)) not in (None, cache.backend):
        raise BackendError(f"cache was made for backend {cache.backend}, and this call has {named}")

    sequences = sequence_count(call)
    if slots is None:
        if sequences > cache.slots:
            raise ValueError(f"cache has {cache.slots} slots, too few for {sequences} sequences")
        return cache._appending(call, None)
    chosen = cache._tensor("slots", slots, True)
    if chosen.shape[0] != sequences:
        raise ValueError(f"slots must have one entry a sequence, {sequences}, got {len(chosen)}")
    return cache._appending(call, chosen)
