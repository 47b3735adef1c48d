"""What the frameworks' functions have in common."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from samebits.core.patching import PatchError, patched_methods, unwrapped
from samebits.logprob import TokenStats, token_stats


def caller_variables(package: str) -> dict[str, Any] | None:
    """The variables of the function that called a replaced one, if it is one of `package`'s.

    A framework hands its fused head a weight, and only this tells whose model that is. Its forwards
    can't be replaced instead: classes and closures hold them from before a patch.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("samebits.", "torch.")):
            return dict(frame.f_locals) if module.startswith(package) else None
        frame = frame.f_back
    return None


def model_of(caller: dict[str, Any]) -> Any:
    if "self" not in caller:  # torch.compile drops the variables that a function has done with
        raise PatchError("can't tell whose head this is: don't compile the model's fused forward")
    return caller["self"]


def chosen_dtype(lm_head: nn.Module) -> torch.dtype | None:
    """The `dtype` that samebits-models patched this head with, which autocast doesn't override."""
    forward = patched_methods(unwrapped(lm_head)[0]).get("forward")
    return None if forward is None else forward.options.get("dtype")


def in_compute_dtype(
    hidden: Tensor, weight: Tensor, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Both in `dtype`, else in autocast's, else in the hidden states'."""
    if dtype is None:
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    # ZeRO-3 takes a gathered parameter's memory back before backward reads it.
    return hidden.to(dtype), weight.to(dtype, copy=hasattr(weight, "ds_id"))


def row_stats(logits: Tensor, **options: Any) -> TokenStats:
    """For a caller with no targets."""
    return token_stats(logits, logits.new_zeros(logits.shape[:-1], dtype=torch.int64), **options)
