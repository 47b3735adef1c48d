"""Checks the public functions' arguments, and brings them into the form that backends take."""

import math
from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    check_choice,
    check_flag,
    check_number,
    check_same_dtype,
    check_same_shape,
    check_tensor,
    checked_out_dtype,
)
from samebits.swiglu.contract import MAX_ALPHA, MAX_OFFSET, MIN_ALPHA, MIN_LIMIT

_FLOAT32_MAX = torch.finfo(torch.float32).max


def check_pair(gate: Any, up: Any) -> None:
    check_tensor("gate", gate, FLOATS)
    check_tensor("up", up, FLOATS, gate.device)
    check_same_dtype("up", up, "gate", gate)
    check_same_shape("up", up, "gate", gate)


def check_packed(gate_up: Any) -> None:
    check_tensor("gate_up", gate_up, FLOATS)
    if gate_up.ndim == 0 or gate_up.shape[-1] % 2:
        raise ValueError(
            f"gate_up must be [..., 2D], with an even last size, got {list(gate_up.shape)}"
        )


def wants_float32(out_dtype: Any, like: Tensor) -> bool:
    return out_dtype is not None and checked_out_dtype(out_dtype, like.dtype) is not like.dtype


def checked_options(
    like: Tensor,
    out_dtype: Any,
    rounding: Any,
    alpha: Any,
    up_offset: Any,
    limit: Any,
    limit_after_silu: Any,
) -> tuple[bool, bool, float, float, float, bool]:
    """A call's fields from `float32_result` on."""
    check_choice("rounding", rounding, ("once", "eager"))
    limit = math.inf if limit is None else check_number("limit", limit, MIN_LIMIT, math.inf)
    return (
        wants_float32(out_dtype, like),
        rounding == "eager" and like.dtype is not torch.float32,
        check_number("alpha", alpha, MIN_ALPHA, MAX_ALPHA),
        check_number("up_offset", up_offset, -MAX_OFFSET, MAX_OFFSET),
        limit if limit <= _FLOAT32_MAX else math.inf,
        check_flag("limit_after_silu", limit_after_silu),
    )
