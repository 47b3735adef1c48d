"""The type that a patched model computes in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def compute_dtype(parameter: Tensor, chosen: torch.dtype | None) -> torch.dtype:
    """The patch's `dtype`, else autocast's, else the parameter's own."""
    if chosen is not None:
        return chosen
    kind = parameter.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return parameter.dtype


def is_autocast_to_another(dtype: torch.dtype, x: Tensor) -> bool:
    """Whether an operator would round its inputs again, after they were rounded to `dtype`."""
    kind = x.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return is_on and torch.get_autocast_dtype(kind) is not dtype


def computing_in(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[object]:
    """Under the caller's autocast or without it, adapters and the like then compute alike."""
    is_narrow = dtype in (torch.bfloat16, torch.float16) and device.type != "meta"
    return torch.autocast(device.type, dtype) if is_narrow else nullcontext()


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without its microsecond where there is nothing to do."""
    return x if x.dtype is dtype else x.to(dtype)
