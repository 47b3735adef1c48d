"""What the frameworks' functions have in common."""

from typing import Any

import torch
from torch import Tensor

from samebits.logprob import TokenStats, token_stats


def in_compute_dtype(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Both in autocast's dtype, or else in the hidden states'."""
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    # ZeRO-3 takes a gathered parameter's memory back before backward reads it.
    return hidden.to(dtype), weight.to(dtype, copy=hasattr(weight, "ds_id"))


def row_stats(logits: Tensor, **options: Any) -> TokenStats:
    """For a caller with no targets."""
    return token_stats(logits, logits.new_zeros(logits.shape[:-1], dtype=torch.int64), **options)
