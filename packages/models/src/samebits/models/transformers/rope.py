"""Gives an attention module our `rope`, in the place of its file's `apply_rotary_pos_emb`.

The module runs its class's own forward, rebuilt to look that one name up elsewhere. Replacing the
function in its file would change every model of the family.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from samebits.attention import rope
from samebits.core.patching import isolated
from samebits.models.parts.part import Part
from samebits.models.parts.rotary import LAYOUTS

_NAME = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class _Forward:
    cls: type[nn.Module]
    layout: str
    interleaved: bool
    function: Callable[..., Any] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        theirs = inspect.unwrap(self.cls.forward).__globals__[_NAME]
        ours = partial(_apply, theirs, self.layout, self.interleaved)
        object.__setattr__(self, "function", _rebuilt(self.cls.forward, {_NAME: ours}))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self.cls, self.layout, self.interleaved)


def rope_part(module: nn.Module, layout: str) -> Part | None:
    """`layout` is that of the tables that the model makes."""
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, FunctionType) or _NAME not in forward.__code__.co_names:
        return None
    for interleaved in (False, True):
        if _rotates(forward.__globals__.get(_NAME), layout, interleaved):
            return Part(_attention, {"forward": _Forward(type(module), layout, interleaved)})
    return None


def _rotates(theirs: Any, layout: str, interleaved: bool) -> bool:
    """Whether it turns a head's first channels, as `rope` does. It may refuse to turn only some."""
    with isolated():
        for pairs in (8, 4):
            q, k, angles = (
                torch.randn(2, 4, 3, 16),
                torch.randn(2, 2, 3, 16),
                torch.randn(2, 3, pairs),
            )
            try:
                got = theirs(q, k, *(LAYOUTS[layout][0](x) for x in (angles.cos(), angles.sin())))
            except Exception:
                return pairs == 4
            expected = [_turned(x, angles[:, None], interleaved) for x in (q, k)]
            if not all(
                torch.allclose(*pair, atol=1e-5) for pair in zip(got, expected, strict=True)
            ):
                return False
    return True


def _turned(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    pairs, result = angles.shape[-1], x.clone()
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = torch.complex(x[..., first], x[..., second]) * torch.polar(angles * 0 + 1, angles)
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def _rebuilt(function: Any, names: dict[str, Any]) -> Any:
    """A copy with other globals, inside copies of its decorators."""
    inner = getattr(function, "__wrapped__", None)
    scope, closure = function.__globals__, function.__closure__
    if inner is None:
        # With `__name__`, torch.compile would read the globals of that module instead.
        scope = {name: x for name, x in scope.items() if name != "__name__"} | names
    else:
        replaced = CellType(_rebuilt(inner, names))
        closure = tuple(replaced if _holds(x, inner) else x for x in closure or ())
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _attention(
    module: nn.Module, *args: Any, dtype: torch.dtype | None, forward: _Forward, **kwargs: Any
) -> Any:
    return forward.function(module, *args, **kwargs)


def _apply(theirs: Any, layout: str, interleaved: bool, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or args[0].ndim != 4 or args[2].ndim != 3:
        return theirs(*args, **kwargs)
    cos, sin = (LAYOUTS[layout][1](x) for x in args[2:])
    q, k = (rope(x.transpose(1, 2), cos, sin, interleaved=interleaved) for x in args[:2])
    return q.transpose(1, 2), k.transpose(1, 2)
