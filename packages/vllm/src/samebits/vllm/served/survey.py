"""Learns a patched model's layout by running it once, with no weights."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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
        residuals: the pairs `(block, reader)` for which it runs `reader(residual + block(...))`.
    """

    def __init__(self, backbone: nn.Module) -> None:
        self.attentions: dict[nn.Module, AttentionShape] = {}
        self.states: dict[nn.Module, StateShape] = {}
        ids = torch.zeros(1, 2, dtype=torch.int64, device="meta")
        with ExitStack() as hooks, torch.no_grad(), _Flow() as flow:
            for module in backbone.modules():
                hooks.enter_context(module.register_forward_hook(flow.note_call))
            backbone(input_ids=ids, position_ids=ids, **{ENGINE: self})
        linears = ([x for x in each if isinstance(x, nn.Linear)] for each in flow.readers.values())
        self.siblings = list(filter(None, linears))
        self.residuals = [
            (block, flow.readers[total][0])
            for total, block in flow.sums.items()
            if total in flow.readers
        ]

    def attention(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Tensor:
        _, _, key_heads, head_size = k.shape
        self.attentions[module] = AttentionShape(
            q.shape[2], key_heads, head_size, options["window"]
        )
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


class _Flow(TorchFunctionMode):
    """Where tensors go between modules. A tensor's hash is its identity."""

    def __init__(self) -> None:
        super().__init__()
        self.readers: dict[Tensor, list[nn.Module]] = {}  # in the order in which they return
        self.makers: dict[Tensor, nn.Module] = {}  # the outermost module that returned it
        self.sums: dict[Tensor, nn.Module] = {}  # of a residual and that module's result

    def note_call(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        if args and isinstance(args[0], Tensor):
            self.readers.setdefault(args[0], []).append(module)
        if isinstance(first := result[0] if isinstance(result, tuple) else result, Tensor):
            self.makers[first] = module

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is Tensor.add and isinstance(args[1], Tensor) and args[1] in self.makers:
            residual, x = args
            if (residual.shape, residual.dtype) == (x.shape, x.dtype):
                self.sums[result] = self.makers[x]
        return result
