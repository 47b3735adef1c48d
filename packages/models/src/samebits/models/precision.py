"""The type that a patched model computes in."""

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


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without its microsecond where there is nothing to do."""
    return x if x.dtype is dtype else x.to(dtype)
