"""Finds out what a transformers model does between its backbone and its logits.

A fused head is given hidden states and a weight, but a model may also scale or cap its logits, add
a bias, or transform the hidden states first. Each family has its own config keys for that. So the
model's own forward is run, with stand-ins for its backbone and its LM head.
"""

import __future__

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from samebits.core.patching import unwrapped

_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


class UnfusableError(Exception):
    """The head does something that `linear_logprob` doesn't, which the message names."""


class Head(NamedTuple):
    """The logits are those of `linear_logprob` with these and the LM head's parameters."""

    hidden: Tensor
    logit_scale: float
    softcap: float | None


def fused_head(model: Any, hidden: Tensor) -> Head:
    """`hidden` is the backbone's output, `[B, T, D]`. Nothing is multiplied by the weight."""
    lm_head = model.get_output_embeddings()
    names = [name for name, child in model.named_children() if child is lm_head]
    if not names:
        raise UnfusableError("its LM head is inside another module")
    for module in unwrapped(lm_head):
        if type(module).forward is not nn.Linear.forward:
            raise UnfusableError(
                f"its LM head is a {type(module).__module__}.{type(module).__name__}"
            )
    try:
        logits = _run_head(model, hidden, **dict.fromkeys(names, _StandIn(lm_head, _Logits)))
    except Exception as error:  # any use of the logits that `_Logits` lacks
        raise UnfusableError(
            f"its forward does more than scale and cap the logits ({error})"
        ) from error
    if not isinstance(logits, _Logits) or logits.hidden.shape[:-1] != hidden.shape[:-1]:
        raise UnfusableError("its forward doesn't apply the LM head to each token")
    if logits.inside_tanh is None:
        return Head(logits.hidden, float(logits.scale), None)
    return Head(logits.hidden, float(logits.inside_tanh * logits.scale), float(logits.scale))


def own_logits(model: Any, hidden: Tensor) -> Tensor:
    """What the model's forward returns when its backbone gives `hidden`."""
    return _run_head(model, hidden)


def _run_head(model: Any, hidden: Tensor, **children: Any) -> Any:
    backbone = model.base_model_prefix if model.base_model is not model else "model"
    children[backbone] = _StandIn(getattr(model, backbone), lambda *_, **__: _Outputs(hidden))
    twin = object.__new__(type(model))  # the model itself stays as other threads know it
    vars(twin).update(vars(model), **children)
    ids = torch.zeros((), dtype=torch.int64, device=hidden.device).expand(hidden.shape[:-1])
    outputs = _own_forward(type(model))(twin, input_ids=ids)
    return outputs[0] if isinstance(outputs, tuple) else outputs.logits


class _StandIn:
    """Has a module's attributes, and answers in place of it and of a model inside it."""

    def __init__(self, module: nn.Module, answer: Callable[..., Any]) -> None:
        self._module, self._answer = module, answer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._answer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return _StandIn(value, self._answer) if hasattr(value, "base_model_prefix") else value


class _Outputs:
    """A backbone's outputs, with nothing but the last hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


@dataclass(frozen=True)
class _Logits:
    """`scale * lm_head(hidden)`, or `scale * tanh(inside_tanh * lm_head(hidden))`.

    The factors are exact, so that dividing by a cap and multiplying by it leave a scale of 1.
    """

    hidden: Tensor
    scale: Fraction = Fraction(1)
    inside_tanh: Fraction | None = None

    def __mul__(self, factor: Any) -> Self:
        return replace(self, scale=self.scale * _positive(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Self:
        return replace(self, scale=self.scale / _positive(divisor))

    def tanh(self) -> Self:
        if self.inside_tanh is not None:
            raise TypeError("a second tanh")
        return replace(self, scale=Fraction(1), inside_tanh=self.scale)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is not torch.tanh:
            raise TypeError(function.__name__)
        return args[0].tanh()

    def _unchanged(self, *args: Any, **kwargs: Any) -> Self:
        """The fused head keeps logits in float32, whatever type the model has them in."""
        return self

    contiguous = float = to = _unchanged


def _positive(factor: Any) -> Fraction:
    if not isinstance(factor, int | float) or factor <= 0:
        raise TypeError(f"a factor that is no positive number: {type(factor).__name__}")
    return Fraction(factor)


def _own_forward(cls: Any) -> Callable[..., Any]:
    return _from_source(cls) if cls.forward.__module__.startswith("verl.") else cls.forward


@cache
def _from_source(cls: type[nn.Module]) -> Callable[..., Any]:
    """verl assigns its forward to the model's class, and keeps no copy of the class's own."""
    for owner in cls.__mro__:
        if "forward" not in vars(owner):
            continue
        source: Any = ast.parse(textwrap.dedent(inspect.getsource(owner)))
        for method in source.body[0].body:
            if isinstance(method, ast.FunctionDef) and method.name == "forward":
                method.decorator_list, source.body = [], [method]  # they document and pack outputs
                found: dict[str, Any] = {}
                code = compile(source, f"<{owner.__name__}>", "exec", _LAZY_ANNOTATIONS)
                exec(code, vars(sys.modules[owner.__module__]), found)
                return found["forward"]
    raise TypeError(f"{cls.__name__} has no forward of its own")
