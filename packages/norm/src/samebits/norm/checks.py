"""Checks the public functions' arguments, and brings them into the form that backends take."""

from typing import Any

import torch
from torch import Tensor

from samebits.core import library
from samebits.core.arguments import FLOATS, check_choice, check_number, check_tensor
from samebits.core.outputs import check_out
from samebits.norm.calls import Normalize

_FLOAT32_MAX = torch.finfo(torch.float32).max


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
    _check_plain("x", x, None)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must be [..., H] with H at least 1, got {list(x.shape)}")
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            _check_plain(name, vector, x.device)
            if vector.shape != x.shape[-1:]:
                raise ValueError(
                    f"{name} must be [{x.shape[-1]}], as x's last size, got {list(vector.shape)}"
                )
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
    if residual.dtype not in (call.x_dtype, torch.float32):
        raise TypeError(
            f"residual must have x's dtype, {call.x_dtype}, or torch.float32, got {residual.dtype}"
        )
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
    if call.residual is None or not isinstance(out, (tuple, list)):
        check_out(out, x.shape, call.y_dtype, x.device)
        return (out,)
    if len(out) != 2:
        raise ValueError(f"out must be a tensor or the pair (y, sum), got {len(out)} items")
    check_out(out[0], x.shape, call.y_dtype, x.device, "out[0]")
    check_out(out[1], x.shape, call.residual.dtype, x.device, "out[1]")
    return tuple(out)


def _check_plain(name: str, value: Any, device: torch.device | None) -> None:
    check_tensor(name, value, FLOATS, device)
    if hasattr(value, "device_mesh"):
        raise TypeError(
            f"{name} must be a plain tensor, got a DTensor: pass its full_tensor(), "
            "or its to_local() if every rank holds whole rows"
        )


def _check_like_x(name: str, value: Any, x: Tensor) -> None:
    _check_plain(name, value, x.device)
    if value.shape != x.shape:
        raise ValueError(
            f"{name} must have x's shape, {list(x.shape)}, got {list(value.shape)}; "
            "nothing is broadcast"
        )


def _checked_dtype(name: str, value: Any, default: torch.dtype) -> torch.dtype:
    if value is None:
        return default
    check_choice(name, value, (*FLOATS, None))
    return value
