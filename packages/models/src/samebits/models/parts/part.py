"""What the recognisers of parts share."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn


class Part(NamedTuple):
    """A module's forward is to be `function(module, ..., dtype=..., **options)`.

    Pickled models refer to these functions by name.
    """

    function: Callable[..., Any]
    options: dict[str, Any]


def in_order(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A forward's arguments, whatever its class calls them."""
    if not kwargs:
        return args
    return inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:]


def count_inputs(module: nn.Module) -> int:
    return len(inspect.signature(type(module).forward).parameters) - 1


def shapes_of_parameters(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: whole_shape(x) for name, x in module.named_parameters(recurse=False)}


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    """DeepSpeed's ZeRO-3 leaves a parameter empty between calls."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
