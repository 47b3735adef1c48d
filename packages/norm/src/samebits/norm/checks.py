"""Checks the public functions' arguments, and brings them into the form that backends take."""

from typing import Any

import torch
from torch import Tensor

from samebits.core import library
from samebits.core.arguments import (
    FLOATS,
    check_choice,
    check_dtype,
    check_number,
    check_plain_tensor,
    check_same_dtype,
    check_same_shape,
    check_shape,
)
from samebits.core.outputs import check_out
from samebits.core.several_outputs import checked_out_tuple
from samebits.norm.calls import Normalize

_FLOAT32_MAX = torch.finfo(torch.float32).max
_WHEN_LOCAL = "if every rank holds whole rows"


def checked_call(
    x: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    weight_offset: Any,
    rounding: Any,
    weight_dtype: Any,
    out_dtype: Any,
    *,
    centred: bool = False,
) -> Normalize:
    """A call with no residual and no gate."""
    check_plain_tensor("x", x, FLOATS, None, _WHEN_LOCAL)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must be [..., H] with H at least 1, got {list(x.shape)}")
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            check_plain_tensor(name, vector, FLOATS, x.device, _WHEN_LOCAL)
            check_shape(name, vector, x.shape[-1:])
    check_choice("rounding", rounding, ("once", "eager"))
    weight_offset = check_number("weight_offset", weight_offset, -_FLOAT32_MAX, _FLOAT32_MAX)
    if weight is None and weight_offset != 0:
        raise ValueError(f"weight_offset must be 0 without a weight, got {weight_offset}")
    return Normalize(
        x,
        None,
        None,
        weight,
        bias,
        check_number("eps", eps, 0.0, _FLOAT32_MAX),
        torch.is_grad_enabled() or library.tracing(),  # a traced program may be trained later
        centred,
        False,
        rounding == "eager",
        weight_offset,
        _checked_dtype("weight_dtype", weight_dtype, torch.float32),
        x.dtype,
        _checked_dtype("out_dtype", out_dtype, x.dtype),
    )


def with_residual(call: Normalize, residual: Any) -> Normalize:
    _check_like_x("residual", residual, call.x)
    check_same_dtype("residual", residual, "x", call.x, or_float32=True)
    return Normalize(call.x, residual, *call[2:])


def with_gate(call: Normalize, gate: Any, activation: Any) -> Normalize:
    _check_like_x("gate", gate, call.x)
    check_choice("activation", activation, ("silu", "sigmoid"))
    return Normalize(call.x, None, gate, *call[3:8], activation == "sigmoid", *call[9:])


def checked_outs(call: Normalize, out: Any) -> tuple[Tensor, ...]:
    """`out` is y's memory. With a residual it may be a pair, for y and the sum."""
    if out is None:
        return ()
    x = call.x
    if call.residual is None:
        check_out(out, x.shape, call.y_dtype, x.device)
        return (out,)
    layouts = (x.shape, call.y_dtype), (x.shape, call.residual.dtype)
    return checked_out_tuple(out, layouts, x.device)


def _check_like_x(name: str, value: Any, x: Tensor) -> None:
    check_plain_tensor(name, value, FLOATS, x.device, _WHEN_LOCAL)
    check_same_shape(name, value, "x", x)


def _checked_dtype(name: str, value: Any, default: torch.dtype) -> torch.dtype:
    if value is None:
        return default
    check_dtype(name, value, (None, *FLOATS))
    return value
