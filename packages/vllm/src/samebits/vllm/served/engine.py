"""The steps that read earlier tokens, on this rank's heads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samebits import linattn
from samebits.attention import attention, paged_attention, write_kv
from samebits.vllm.served.ranks import Ranks


class Pages(NamedTuple):
    """An attention layer's cache, and where a step's sequences are in it."""

    keys: Tensor
    values: Tensor
    token_slots: Tensor
    block_table: Tensor
    kv_lengths: Tensor
    offsets: Tensor


class States(NamedTuple):
    """A delta-rule layer's cache, and where a step's sequences are in it."""

    rule: linattn.StateCache
    convolution: Tensor
    slots: Tensor
    offsets: Tensor | None  # None if each sequence has one token, which takes fewer launches

    def rows(self, x: Tensor) -> Tensor:
        """From `[1, T, ...]` to the operators' layout, or back."""
        return x.transpose(0, 1) if self.offsets is None else x


class RankEngine(NamedTuple):
    """One step's `Engine`. A layer with no cache takes the tokens for one whole sequence.

    Attributes:
        local: the attention modules whose projections give only this rank's heads.
    """

    ranks: Ranks
    local: set[nn.Module]
    pages: Mapping[nn.Module, Pages]
    states: Mapping[nn.Module, States]

    def attention(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Tensor:
        if module not in self.local:
            q, k, v = map(self._own_heads, (q, k, v))
        options = self._own_options(options, q.shape[2])
        if (pages := self.pages.get(module)) is None:
            result = attention(q, k, v, **options)
        else:
            write_kv(k[0], v[0], pages.keys, pages.values, pages.token_slots)
            past = pages.keys, pages.values, pages.block_table, pages.kv_lengths
            result = paged_attention(q[0], *past, cu_seqlens=pages.offsets, **options)[None]
        return result if module in self.local else self._all_heads(result)

    def convolution(self, layer: nn.Module, tokens: Tensor, weight: Tensor) -> Tensor:
        """Every rank runs all the channels: their state is small."""
        if (states := self.states.get(layer)) is None:
            return linattn.causal_conv1d(tokens, weight)
        past: dict[str, Any] = {"slots": states.slots, "cu_seqlens": states.offsets}
        result = linattn.causal_conv1d(
            states.rows(tokens), weight, state=states.convolution, **past
        )
        return states.rows(result)

    def delta_rule(
        self, layer: nn.Module, rule: str, inputs: tuple[Tensor, ...], options: dict[str, Any]
    ) -> Tensor:
        inputs = tuple(map(self._own_heads, inputs))
        options = self._own_options(options, inputs[2].shape[2])
        function = getattr(linattn, rule)
        if (states := self.states.get(layer)) is None:
            return self._all_heads(function(*inputs, **options).output)
        options |= {"cache": states.rule, "slots": states.slots, "cu_seqlens": states.offsets}
        return self._all_heads(states.rows(function(*map(states.rows, inputs), **options).output))

    def _own_heads(self, x: Tensor) -> Tensor:
        return x if self.ranks.size == 1 else x[:, :, self.ranks.share(x.shape[2])]

    def _all_heads(self, x: Tensor) -> Tensor:
        return self.ranks.gather(x.flatten(2)).unflatten(2, (-1, x.shape[3]))

    def _own_options(self, options: dict[str, Any], own_heads: int) -> dict[str, Any]:
        """Those that are tensors, such as sinks, have the same number of values for each head."""
        heads = own_heads * self.ranks.size
        return {
            name: x[self.ranks.share(heads, len(x) // heads)] if torch.is_tensor(x) else x
            for name, x in options.items()
        }
