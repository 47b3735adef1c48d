"""The pool of states that serving appends to."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from samebits.core import BackendError
from samebits.core.arguments import check_device, check_integer
from samebits.core.library import in_forward_mode
from samebits.core.settings import requested_backend
from samebits.linattn import reruns, stored
from samebits.linattn.calls import CACHE_FIELDS, SHARED_FIELDS, Append, Attend, sequence_count
from samebits.linattn.checks import check_floats
from samebits.linattn.contract import LINATTN
from samebits.linattn.pools import (
    Form,
    Layout,
    buffer_layout,
    call_without_tokens,
    check_pools,
    checked_form,
    pool_layout,
    pools_in,
    writable,
)
from samebits.linattn.slots import Slots, slot_tensor, slots_to_change, writes_to
from samebits.linattn.steps import APPEND

__all__ = ["Slots", "StateCache", "checked_append"]

_FORM_NAMES = ("rule", "key_heads and key_dim", "value_heads and value_dim", "dtype", "device")


class StateCache:
    """The decoding cache of `gdn`, `kda` or `gdn2`, which gives decode the bits of training.

    Each of its slots holds one sequence, and starts empty. Pass it as
    `gdn(..., cache=cache, slots=slots)`. However a sequence is cut into such calls, its outputs
    have the bits of one call over all of it.

    The methods take slots as integers, or as a tensor on the cache's device, and skip slot -1.
    Given a GPU tensor they don't wait: a slot out of range is skipped too, and reads as NaN.

    Args:
        rule: "gdn", "kda" or "gdn2".
        slots: how many sequences it can hold.
        key_heads, key_dim: the H and K of the calls' q and k.
        value_heads, value_dim: the HV and V of their v. HV is a multiple of H.
        dtype: that of q, k and v.
        device: where it lives.
        backend: "cuda", "triton" or "reference". None takes the fastest for such calls. It is
            chosen here, and every call on this cache uses it.
        buffers: tensors for it to live in, whose contents it takes as they are. Each is
            `[slots, *shape]` for a name of `slot_layout`, with any stride between slots that is a
            multiple of 16 bytes. A slot of zeros is empty, and a copy of a slot in every buffer
            continues exactly as the original would.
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
        buffers: Mapping[str, Tensor] | None = None,
    ) -> None:
        form = checked_form(Form(rule, key_heads, value_heads, key_dim, value_dim, dtype))
        slots = check_integer("slots", slots, 1, 2**31 - 1)
        device, backend = _placed(form, device, backend)
        if buffers is not None:
            pools = pools_in(buffers, buffer_layout(form, backend), slots, device)
        else:
            pools = {
                name: torch.zeros((slots, *shape), dtype=kind, device=device)
                for name, (shape, kind) in pool_layout(form, backend).items()
            }
        self._adopt(form, backend, pools, borrowed=buffers is not None)

    @staticmethod
    def slot_layout(
        rule: str,
        *,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        dtype: torch.dtype,
        device: torch.device | str | int,
        backend: str | None = None,
    ) -> Layout:
        """What `buffers` must hold: one slot's `(shape, dtype)` in each buffer, by its name.

        The arguments are those of the constructor.
        """
        form = checked_form(Form(rule, key_heads, value_heads, key_dim, value_dim, dtype))
        return buffer_layout(form, _placed(form, device, backend)[1])

    @property
    def lengths(self) -> Tensor:
        """A copy of each slot's count of tokens since it was last reset or loaded."""
        return self._lengths.clone()

    @property
    def bytes_per_slot(self) -> int:
        """The memory that one sequence takes, whatever its length."""
        return sum(pool[0].nbytes for pool in self._pools)

    def reset(self, slots: Slots | None = None) -> None:
        """Empties these slots, or all."""
        if slots is None:
            slots = torch.arange(self.slots, device=self.device)
        index = slots_to_change("slots", slots, self._lengths)
        if index.shape[0]:
            writes = writes_to(index)
            writes.store(self._states, 0)
            writes.store(self._lengths, 0)

    def copy(self, source: Slots, target: Slots) -> None:
        """Makes each target continue exactly as its source would. One source may serve them all."""
        sources = slots_to_change("source", source, self._lengths)
        targets = slots_to_change("target", target, self._lengths, distinct=True)
        if sources.shape[0] != 1 and sources.shape != targets.shape:
            raise ValueError(
                f"source must have one slot, or {len(targets)} as target has, got {len(sources)}"
            )
        if targets.shape[0]:
            sources = sources.expand_as(targets)
            writes = writes_to(targets.where(sources >= 0, -1))
            sources = sources[writes.entries].where(writes.wanted, 0)
            # Everything is read first, so that running out of memory leaves no slot half copied.
            copies = [pool[sources] for pool in self._pools]
            for pool, values in zip(self._pools, copies, strict=True):
                pool.index_put_((writes.slots,), values)

    def load(self, slots: Slots, states: Tensor) -> None:
        """Starts a sequence in each slot, as `initial_state=states` would: `[N, HV, V, K]`."""
        index = slots_to_change("slots", slots, self._lengths, distinct=True)
        check_floats("states", states, (index.shape[0], *self._states.shape[1:]), self._states)
        if index.shape[0]:
            writes = writes_to(index)
            writes.store(self._states, states.detach()[writes.entries].to(self._states.dtype))
            writes.store(self._lengths, 0)

    def read(self, slots: Slots | None = None) -> Tensor:
        """The final states of these slots' sequences, or of all: `[N, HV, V, K]`.

        A plain state continues a sequence exactly only from a multiple of `chunk_size` tokens.
        """
        chosen = None if slots is None else slot_tensor("slots", slots, self._lengths, False)
        sequences = self.slots if chosen is None else chosen.shape[0]
        call = call_without_tokens(self._sizes, sequences, self.device)
        states = APPEND[self.rule](self._appending(call, chosen), self.backend).final_state
        assert states is not None
        return states

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything that the cache holds, which `weights_only=True` can load."""
        return self._stored(copied=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies in the `state_dict` of a cache that was made like this one, on any device."""
        reruns.check_first_run(self._lengths)
        header, pools = stored.split(state_dict)
        for name, own in stored.header(self._sizes, self.slots, self.backend).items():
            if header[name] != own:
                raise ValueError(f"state_dict has {name} {header[name]}, and this cache has {own}")
        check_pools("state_dict", pools, pool_layout(self._sizes, self.backend), self.slots)
        for name, pool in pools.items():
            if pool.is_meta and not self._states.is_meta:
                raise ValueError(f"state_dict[{name!r}] must hold data, got a meta tensor")
        for name, pool in self._named_pools.items():
            pool.copy_(pools[name].detach())

    def __getstate__(self) -> dict[str, Any]:
        # A view would take all of the caller's memory with it.
        return self._stored(copied=self._borrowed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        header, pools = stored.split(stored.from_attributes(state) if "_held" in state else state)
        form, backend = Form._make(header[name] for name in Form._fields), header["backend"]
        layout = pool_layout(form, backend)
        check_pools("state_dict", pools, layout, header["slots"], pools["states"].device)
        self._adopt(form, backend, {name: pools[name] for name in layout}, borrowed=False)

    def __repr__(self) -> str:
        return (
            f"StateCache({self.rule!r}, {self.slots}, key_heads={self.key_heads}, "
            f"value_heads={self.value_heads}, key_dim={self.key_dim}, value_dim={self.value_dim}, "
            f"dtype={self.dtype}, device='{self.device}', backend={self.backend!r})"
        )

    def _adopt(self, form: Form, backend: str, pools: dict[str, Tensor], borrowed: bool) -> None:
        """The device is that of the pools, which `map_location` may have moved."""
        self._named_pools = {name: writable(pool) for name, pool in pools.items()}
        self._pools = list(self._named_pools.values())
        self._states, self._lengths = self._pools[:2]
        self._held = [self._named_pools.get(name) for name in CACHE_FIELDS[2:]]
        self._sizes, self._borrowed = form, borrowed
        self.rule, self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.dtype = form
        self.slots, self.device, self.backend = len(self._states), self._states.device, backend
        keys, values = (self.key_heads, self.key_dim), (self.value_heads, self.value_dim)
        self._form = self.rule, keys, values, self.dtype, self.device
        self._key = form, self.slots, self.device, backend, *(x.stride(0) for x in self._pools)
        reruns.note_new_cache(self._lengths)

    def _signature(self) -> tuple[tuple[Any, ...], list[Tensor]]:
        """For core's fast path."""
        return self._key, self._pools

    def _stored(self, copied: bool) -> dict[str, Any]:
        pools = {name: x.clone() if copied else x for name, x in self._named_pools.items()}
        return stored.header(self._sizes, self.slots, self.backend) | pools

    def _appending(self, call: Attend, slots: Tensor | None) -> Append:
        own = slots, call.with_final_state, call.validate, self._states, self._lengths, *self._held
        return Append._make(call[: len(SHARED_FIELDS)] + own)


def _placed(form: Form, device: Any, backend: str | None) -> tuple[torch.device, str]:
    device = torch.empty(0, device=check_device("device", device)).device
    call = call_without_tokens(form, 0, device)
    return device, LINATTN.choose(call, device, requested_backend(backend)).backend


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
    if in_forward_mode() and any(map(_has_tangent, call)):  # autograd would raise after the write
        raise NotImplementedError(f"samebits' cached_{rule} has no forward-mode gradient (jvp)")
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
    chosen = slot_tensor("slots", slots, cache._lengths, True)
    if chosen.shape[0] != sequences:
        raise ValueError(f"slots must have one entry a sequence, {sequences}, got {len(chosen)}")
    return cache._appending(call, chosen)


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and unpack_dual(value).tangent is not None
