"""Finds and fuses `silu(gate) * up` inside a forward that computes more than that.

The forward stays the model's own. Its SiLU returns an `AwaitingUp`, and the product that follows
runs the kernel. A dry run shows beforehand that the forward does nothing else with that value.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from samebits.core.patching import isolated, stand_in


class AwaitingUp:
    """Stands for `silu(gate)`. Its product with `up` is `multiply(gate, up)`."""

    def __init__(self, multiply: Callable[[Tensor, Tensor], Tensor], gate: Tensor) -> None:
        self.multiply, self.gate = multiply, gate

    def mul(self, up: Tensor) -> Tensor:
        return self.multiply(self.gate, up)

    __mul__ = __rmul__ = mul

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.mul, Tensor.mul, Tensor.__mul__) or kwargs:
            return NotImplemented
        return args[0].mul(args[1]) if isinstance(args[0], cls) else args[1].mul(args[0])


class DeferredSilu(TorchFunctionMode):
    """Inside it, the function `silu` returns `defer(gate)`."""

    def __init__(self, defer: Callable[[Tensor], AwaitingUp]) -> None:
        super().__init__()
        self.defer = defer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.silu and not kwargs.get("inplace"):
            return self.defer(args[0])
        return func(*args, **kwargs)


def count_products(module: nn.Module, activation: str | None, *, own_gate: bool) -> int | None:
    """How often a dry run multiplies a SiLU by a tensor like it. None if it does more, or fails.

    Args:
        activation: the child that is the SiLU, or None for the function.
        own_gate: whether experts run their own `_apply_gate`, and not a replacement.
    """
    if any(x.element_size() < 2 for x in module.parameters(recurse=False)):
        return None  # quantised experts run kernels of their own
    for inputs in _plausible_inputs(module):
        with suppress(Exception), isolated():  # the wrong inputs, or another use of the SiLU
            runs = [_DryRun(module, activation, own_gate, mode) for mode in (True, False)]
            return min(run.count(inputs) for run in runs)
    return None


class _DryRun:
    def __init__(self, module: Any, activation: str | None, own_gate: bool, training: bool) -> None:
        self.awaiting = self.products = 0
        members: dict[str, Any] = {
            name: partial(self._project, child.out_features)
            for name, child in module.named_children()
            if is_projection(child)
        }
        if activation is not None:
            members[activation] = self._defer
        if not own_gate:
            members["_apply_gate"] = lambda gate_up: gate_up.chunk(2, -1)[0]
        self.twin = stand_in(module, members, training=training)
        self.mode = DeferredSilu(self._defer) if activation is None else nullcontext()

    def count(self, inputs: Callable[[], tuple[Tensor, ...]]) -> int:
        forward = type(self.twin).forward
        with _ShapesOnly(), self.mode:
            if hasattr(self.twin, "_apply_gate"):
                forward = inspect.unwrap(forward)  # the "eager" implementation
                self.twin._apply_gate(torch.zeros(1, self._gate_up_width()))
            forward(self.twin, *inputs())
        if self.awaiting != self.products:
            raise TypeError("a SiLU isn't multiplied exactly once")
        return self.products

    def _gate_up_width(self) -> int:
        return 2 * getattr(self.twin, "intermediate_dim", 8)

    def _project(self, width: int, x: Tensor) -> Tensor:
        return torch.zeros(*x.shape[:-1], width, dtype=x.dtype)

    def _defer(self, gate: Tensor) -> AwaitingUp:
        self.awaiting += 1
        return AwaitingUp(partial(self._multiply, gate._version), gate)

    def _multiply(self, version: int, gate: Tensor, up: Tensor) -> Tensor:
        if (gate.shape, gate.dtype, gate._version) != (up.shape, up.dtype, version):
            raise TypeError("this product isn't swiglu's")
        self.products += 1
        return torch.zeros_like(gate)


class _ShapesOnly(TorchFunctionMode):
    """Makes zeros of any result of an activation and a stand-in's weight, which has no values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        floats = [x for x in tree_leaves(call) if isinstance(x, Tensor) and x.is_floating_point()]
        if len({x.is_meta for x in floats}) < 2:
            return func(*call[0], **call[1])
        call = tree_map_only(Tensor, lambda x: x.to("meta"), call)
        result = func(*call[0], **call[1])
        return tree_map_only(Tensor, partial(torch.zeros_like, device="cpu"), result)


def is_projection(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def _plausible_inputs(module: Any) -> Iterator[Callable[[], tuple[Tensor, ...]]]:
    """Tokens of each width that a weight has; for experts, with a route and its weight for each."""
    stacked = [x.shape for x in module.parameters(recurse=False) if x.ndim == 3]
    widths = [child.in_features for child in module.children() if is_projection(child)]
    widths += [width for shape in stacked for width in shape[1:]]
    rows = stacked[0][0] if stacked else 2  # some experts take an equal share each
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    required = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)

    if stacked and len(parameters) >= 3:
        routing = [(torch.int64, 1), (torch.float32, 1)]
    else:  # experts that every token uses take only the weights
        routing = [(torch.float32, rows)] if stacked and required == 2 else []

    def inputs(*shape: int) -> tuple[Tensor, ...]:
        return torch.zeros(shape), *(torch.zeros(rows, n, dtype=dtype) for dtype, n in routing)

    if required <= 1 + len(routing):
        for width in dict.fromkeys(widths):
            yield partial(inputs, rows, width)
            yield partial(inputs, 1, rows, width)
