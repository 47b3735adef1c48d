"""Learns a patched model's layout by running it once, with no weights."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samebits.models.transformers.engine import ENGINE


class AttentionShape(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    window: int | None


class StateShape(NamedTuple):
    rule: str
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    conv_channels: int
    conv_width: int


class Survey:
    """An engine that computes nothing.

    Attributes:
        attentions, states: the shape of each layer that needs a cache.
        siblings: the linear layers, grouped by the input that they read, in the order of the calls.
    """

    def __init__(self, backbone: nn.Module) -> None:
        self.attentions: dict[nn.Module, AttentionShape] = {}
        self.states: dict[nn.Module, StateShape] = {}
        readers: dict[Tensor, list[nn.Linear]] = {}  # a tensor's hash is its identity
        with ExitStack() as hooks, torch.no_grad():
            for module in backbone.modules():
                if isinstance(module, nn.Linear):
                    hook = module.register_forward_pre_hook(
                        lambda linear, args: readers.setdefault(args[0], []).append(linear)
                    )
                    hooks.enter_context(hook)
            ids = torch.zeros(1, 2, dtype=torch.int64, device="meta")
            backbone(input_ids=ids, position_ids=ids, **{ENGINE: self})
        self.siblings = list(readers.values())

    def attention(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Tensor:
        self.attentions[module] = AttentionShape(q.shape[2], *k.shape[2:], options["window"])  # type: ignore[call-arg]
        return q.new_empty(q.shape)

    def convolution(self, layer: nn.Module, tokens: Tensor, weight: Tensor) -> Tensor:
        self._conv_shape = weight.shape
        return tokens

    def delta_rule(
        self, layer: nn.Module, rule: str, inputs: tuple[Tensor, ...], options: dict[str, Any]
    ) -> Tensor:
        _, k, v, *_ = inputs
        self.states[layer] = StateShape(rule, *k.shape[2:], *v.shape[2:], *self._conv_shape)
        return v.new_empty(v.shape)
