"""Runs a rule over transformers' padded batches, and keeps their states in its cache."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from samebits.linattn import Result, StateCache, gdn, kda

_RULES: dict[str, Callable[..., Result]] = {"gdn": gdn, "kda": kda}
_SIZES = ("key_heads", "key_dim", "value_heads", "value_dim")


@dataclass(frozen=True)
class Tokens:
    """A layer's call of its rule. Each row is a sequence, unless it is given offsets."""

    rule: str
    inputs: tuple[Tensor, ...]  # q, k, v, g and beta, each `[B, T, ...]`
    mask: Tensor | None  # `[B, T]`, false for padding
    options: dict[str, Any]
    skips_all_padding: bool = False  # else padding after a sequence's start decays its state

    @property
    def length(self) -> int:
        return self.inputs[0].shape[1]

    def needs_gradient(self) -> bool:
        tensors = (*self.inputs, *filter(torch.is_tensor, self.options.values()))
        return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)

    def __getitem__(self, index: Any) -> Self:
        mask = None if self.mask is None else self.mask[index]
        return replace(self, inputs=tuple(x[index] for x in self.inputs), mask=mask)

    def then(self, later: Self) -> Self:
        inputs = tuple(torch.cat(pair, 1) for pair in zip(self.inputs, later.inputs, strict=True))
        if self.mask is None and later.mask is None:
            return replace(later, inputs=inputs)
        masks = [
            torch.ones_like(x.inputs[-1][..., 0], dtype=torch.bool) if x.mask is None else x.mask
            for x in (self, later)
        ]
        return replace(later, inputs=inputs, mask=torch.cat(masks, 1))

    def attend(self, started: Tensor | None = None, **options: Any) -> Tensor:
        """`started` says which sequences have had a token before these."""
        if self.mask is None:
            return self._call(*self.inputs, **options).output
        # Padding before a sequence leaves its state zero, but would move its chunk grid, and so
        # its bits. It goes to the end of one packed row, where the rule skips it.
        kept = self.mask if self.skips_all_padding else self.mask.cumsum(1) > 0
        if started is not None and not self.skips_all_padding:
            kept = kept | started[:, None]
        order = (~kept).flatten().argsort(stable=True)
        offsets = torch.nn.functional.pad(kept.sum(1).cumsum(0), (1, 0))
        packed = (x.flatten(0, 1).index_select(0, order) for x in self.inputs)
        output = self._call(*packed, cu_seqlens=offsets, **options).output
        return output.index_select(0, order.argsort()).unflatten(0, kept.shape)

    def attend_packed(self, offsets: Tensor) -> Tensor:
        output = self._call(*(x.flatten(0, 1) for x in self.inputs), cu_seqlens=offsets).output
        return output.unflatten(0, self.inputs[0].shape[:2])

    def _call(self, *inputs: Tensor, **options: Any) -> Result:
        return _RULES[self.rule](*inputs, **self.options, **options)


class StateCacheLayer(LinearAttentionLayer):  # type: ignore[misc]
    """One layer of a transformers cache, with a `StateCache` in place of its state tensor.

    A `StateCache` has no gradient and can't be rolled back. Tokens that may need either wait in
    `_pending`, and are run again with the next ones, which changes no bit.
    """

    recurrent_states: Any
    is_recurrent_states_initialized: Any

    def __init__(self, layer: LinearAttentionLayer) -> None:
        if type(layer) is not LinearAttentionLayer:
            raise TypeError(
                f"cache must hold a LinearAttentionLayer for this layer, got {type(layer).__name__}"
            )
        self.__dict__.update(vars(layer))
        self._states: StateCache | None = None
        self._pending: Tokens | None = None
        self._packed = False
        # Before transformers 5.14 these are one value each, and there is no rolling back.
        self._has_numbered_states = isinstance(layer.has_previous_state, dict)
        self.record_past: bool = vars(layer).get("record_past", False)
        # An unpatched model may have begun these sequences.
        if self._has_numbered_states:
            self._adopted = layer.recurrent_states[0] if layer.has_previous_state[0] else None
            self.recurrent_states[0], self.is_recurrent_states_initialized[0] = None, False
        else:
            self._adopted = layer.recurrent_states if layer.has_previous_state else None
            self.recurrent_states, self.is_recurrent_states_initialized = None, False

    def begin_call(self, *, packed: bool) -> None:
        """Packed samples leave no state behind, so they have the cache to themselves."""
        held = (self._states, self._pending, self._adopted)
        if self._packed or (packed and any(x is not None for x in held)):
            raise ValueError("cache has one state a row, so it can't continue packed sequences")
        self._packed = packed

    def after_history(self, tokens: Tensor, width: int) -> Tensor:
        """Records the convolution's `[B, T, C]` input, and returns it behind the earlier input."""
        if self._has_numbered_states:
            return self.update_conv_state(tokens.mT, conv_kernel_size=width).mT
        if self.has_previous_state:
            channels = torch.cat([self.conv_states, tokens.mT], -1)
        else:
            channels = tokens.mT
        self.update_conv_state(torch.nn.functional.pad(channels, (width - channels.shape[-1], 0)))
        return channels.mT

    def replace_history(self, tokens: Tensor) -> None:
        """`tokens` are what `after_history` returned, in another order."""
        state = self.conv_states[0] if self._has_numbered_states else self.conv_states
        if self.record_past:  # the state is those tokens themselves
            self.conv_states[0] = tokens.mT
        else:
            kept = min(state.shape[-1], tokens.shape[1])
            state[..., -kept:] = tokens.mT[..., -kept:]

    def attend(self, tokens: Tokens) -> Tensor:
        if self._adopted is not None:
            self._filled(tokens).load(range(len(self._adopted)), self._adopted.mT)
            self._adopted = None
        joined = tokens if self._pending is None else self._pending.then(tokens)
        if self.record_past or tokens.needs_gradient():
            output, self._pending = self._preview(joined), joined
        else:
            output, self._pending = _append(self._filled(joined), joined), None
        return output if joined is tokens else output[:, -tokens.length :]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        rows = beam_idx.to(self.device)
        if self._pending is not None:
            self._pending = self._pending[rows]
        if self._states is not None:
            self._states = _reordered(self._states, rows)

    def crop(self, tokens_to_remove: int) -> None:
        recorded = 0 if self._pending is None else self._pending.length
        if self.record_past and -tokens_to_remove > recorded:
            raise ValueError(f"can't remove {-tokens_to_remove} tokens: {recorded} were recorded")
        super().crop(tokens_to_remove)
        if self.record_past and self._pending is not None:
            kept = self._pending[:, : recorded + int(tokens_to_remove)]
            _append(self._filled(kept), kept)
            self._pending = None

    def reset(self) -> None:
        super().reset()
        self._states, self._pending, self._adopted, self._packed = None, None, None, False

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("a patched model filled this cache, and only a patched one can use it")

    def _filled(self, like: Tokens) -> StateCache:
        if self._states is None:
            _, k, v, *_ = like.inputs
            sizes = zip(_SIZES, (*k.shape[2:], *v.shape[2:]), strict=True)
            self._states = StateCache(
                like.rule, len(k), **dict(sizes), dtype=k.dtype, device=k.device
            )
        return self._states

    def _preview(self, tokens: Tokens) -> Tensor:
        """The differentiable output of tokens that follow the states, which stay as they are."""
        if self._states is None:
            return tokens.attend()
        exact = _append(copy.deepcopy(self._states), tokens)
        if not tokens.needs_gradient():
            return exact
        # A plain state is differentiable, but gives the exact bits only from a chunk boundary.
        close = tokens.attend(self._states.lengths > 0, initial_state=self._states.read())
        return exact - (close.detach() - close)


def state_cache_layer(cache: Any, index: int) -> StateCacheLayer:
    if not isinstance(cache.layers[index], StateCacheLayer):
        cache.layers[index] = StateCacheLayer(cache.layers[index])
    return cache.layers[index]


@torch.no_grad()
def _append(states: StateCache, tokens: Tokens) -> Tensor:
    return tokens.attend(None if tokens.mask is None else states.lengths > 0, cache=states)


def _reordered(states: StateCache, rows: Tensor) -> StateCache:
    if len(rows) == states.slots:
        states.copy(rows, torch.arange(len(rows), device=rows.device))
        return states
    options = {name: getattr(states, name) for name in (*_SIZES, "dtype", "device", "backend")}
    resized = StateCache(states.rule, len(rows), **options)
    for target, source in zip(resized._pools, states._pools, strict=True):
        target[: len(rows)] = source[rows]
    return resized
