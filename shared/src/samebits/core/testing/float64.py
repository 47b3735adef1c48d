"""Hides the drift of a model's other operations, so that its sources can be told apart."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from samebits.core.arguments import check_choice

# What models call, and samebits' own references don't: their bits must stay as they are.
KINDS: Mapping[str, tuple[Callable[..., Any], ...]] = {
    "linear": (functional.linear,),
    "attention": (functional.scaled_dot_product_attention,),
    "convolution": (functional.conv1d, functional.conv2d, functional.conv3d),
    "norm": (functional.layer_norm, functional.rms_norm, Tensor.mean),
    "pointwise": (functional.silu, functional.gelu, torch.sigmoid, Tensor.cos, Tensor.sin),
}


def in_float64(*kinds: str) -> AbstractContextManager[object]:
    """Within this block, these kinds of operation run in float64 and are rounded back.

    Their order of summation then almost never shows, and the drift that remains comes from the
    rest. It is slow, and a diagnosis rather than a guarantee.

    Args:
        kinds: of "linear", "attention", "convolution", "norm" and "pointwise". All by default.
    """
    for kind in kinds:
        check_choice("kinds", kind, tuple(KINDS))
    return _Widening({function for kind in kinds or KINDS for function in KINDS[kind]})


class _Widening(TorchFunctionMode):
    def __init__(self, functions: Collection[Callable[..., Any]]) -> None:
        self.functions = functions

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function not in self.functions or kwargs.get("inplace") or "out" in kwargs:
            return function(*args, **kwargs)
        first = next(filter(_is_float, (*args, *kwargs.values())), None)
        result = function(*map(_widened, args), **{k: _widened(v) for k, v in kwargs.items()})
        return result if first is None else result.to(kwargs.get("dtype") or first.dtype)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _widened(value: Any) -> Any:
    return value.double() if _is_float(value) else value
