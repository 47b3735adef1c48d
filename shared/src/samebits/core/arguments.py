"""Argument checks whose errors name the argument, what came and what is accepted."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(
    name: str, value: Any, dtypes: Collection[torch.dtype], device: torch.device | None = None
) -> None:
    """`device` is that of the call's first tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {_either(dtypes)}, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the other inputs, got {value.device}")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {_either(choices)}, got {value!r}")


def check_number(name: str, value: Any, low: float, high: float) -> float:
    """Returns `value` as a float. The bounds are included, and NaN is refused."""
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (Real, torch.SymFloat)):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        too_large = isinstance(value, int) and abs(value) >= 2**1023
        value = (-math.inf if value < 0 else math.inf) if too_large else float(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, got {value}")
    return value


def check_integer(name: str, value: Any, low: int, high: int) -> int:
    """Returns `value` as an int. The bounds are included."""
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        value = int(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    return value


def check_device(name: str, value: Any) -> torch.device:
    """Returns the device, with the current GPU's index if it had none. None is the default one."""
    if value is None:
        return torch.empty(0).device  # in a form that compilers trace
    if not isinstance(value, torch.device):
        try:
            value = torch.device(value)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{name} must name a torch device, got {value!r}") from error
    if value.index is None and value.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return value


def _either(choices: Collection[Any]) -> str:
    *others, last = (repr(choice) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last
