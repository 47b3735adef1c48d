"""Rounds inputs as autocast does. Do it before `fast_path`, which doesn't see autocast's state."""

from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import FLOATS


def any_autocast() -> bool:
    return torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")  # which it omits


def autocast_input(value: Any) -> Any:
    """Anything but a float32 or 16-bit tensor is left for the checks."""
    if isinstance(value, Tensor) and value.dtype in FLOATS:
        device_type = value.device.type
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
            return value if value.dtype is dtype else value.to(dtype)  # `to` takes a microsecond
    return value
