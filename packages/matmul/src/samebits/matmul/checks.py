"""Checks the public functions' arguments, and brings them into the form that backends take."""

from typing import Any

from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    INDICES,
    check_plain_tensor,
    check_same_dtype,
    check_shape,
    checked_out_dtype,
)
from samebits.core.layout import contiguous
from samebits.core.offsets import check_offset_values
from samebits.matmul.calls import Linear

_WHEN_LOCAL = "if it is sharded by rows of x or by output columns"


def checked_linear(x: Any, weight: Any, bias: Any, out_dtype: Any) -> Linear:
    _check_operands(x, weight, bias)
    if x.ndim == 0:
        raise ValueError("x must be [..., K], got a scalar")
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight must be [N, {x.shape[-1]}], got {list(weight.shape)}")
    return _call(x, weight, bias, None, out_dtype)


def checked_grouped_linear(x: Any, weight: Any, offsets: Any, bias: Any, out_dtype: Any) -> Linear:
    _check_operands(x, weight, bias)
    check_plain_tensor("offsets", offsets, INDICES, x.device)
    if x.ndim != 2:
        raise ValueError(f"x must be [M, K], got {list(x.shape)}")
    if weight.ndim != 3 or weight.shape[0] == 0 or weight.shape[2] != x.shape[1]:
        raise ValueError(
            f"weight must be [E, N, {x.shape[1]}] with E above 0, got {list(weight.shape)}; "
            "pass weight.mT if it is stored as [E, K, N]"
        )
    if offsets.shape != (weight.shape[0] + 1,):
        raise ValueError(
            f"offsets must be [{weight.shape[0] + 1}]: where each group starts, and then where the "
            f"last one ends; got {list(offsets.shape)}"
        )
    return _call(x, weight, bias, offsets, out_dtype)


def check_values(call: Linear) -> None:
    """Only on a CPU, since reading the offsets would wait for a GPU."""
    if call.offsets is not None and call.offsets.is_cpu:
        check_offset_values("offsets", call.offsets.tolist(), len(call.x))


def _check_operands(x: Any, weight: Any, bias: Any) -> None:
    check_plain_tensor("x", x, FLOATS, None, _WHEN_LOCAL)
    check_plain_tensor("weight", weight, FLOATS, x.device, _WHEN_LOCAL)
    check_same_dtype("weight", weight, "x", x)
    if bias is not None:
        check_plain_tensor("bias", bias, FLOATS, x.device, _WHEN_LOCAL)
        check_same_dtype("bias", bias, "x", x, or_float32=True)


def _call(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, out_dtype: Any
) -> Linear:
    if bias is not None:
        check_shape("bias", bias, weight.shape[:-1])
    out_dtype = checked_out_dtype(out_dtype, x.dtype)
    return Linear(x, weight, contiguous(bias), contiguous(offsets), out_dtype)
