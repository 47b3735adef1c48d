"""Checks the public functions' arguments, and brings them into the form that backends take."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import FLOATS, check_tensor
from samebits.core.layout import contiguous
from samebits.matmul.calls import Linear


def checked_linear(x: Any, weight: Any, bias: Any, out_dtype: Any) -> Linear:
    _check_operands(x, weight, bias)
    if x.ndim == 0:
        raise ValueError("x must be [..., K], got a scalar")
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight must be [N, {x.shape[-1]}], got {list(weight.shape)}")
    return _call(x, weight, bias, None, out_dtype)


def checked_grouped_linear(x: Any, weight: Any, offsets: Any, bias: Any, out_dtype: Any) -> Linear:
    _check_operands(x, weight, bias)
    check_tensor("offsets", offsets, (torch.int32, torch.int64), x.device)
    _check_plain("offsets", offsets)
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
            f"last one stops; got {list(offsets.shape)}"
        )
    return _call(x, weight, bias, offsets, out_dtype)


def check_offsets(call: Linear) -> None:
    """Only on a CPU, since reading them would wait for a GPU."""
    if call.offsets is None or not call.offsets.is_cpu:
        return
    offsets, rows = call.offsets.tolist(), len(call.x)
    for at, (previous, offset) in enumerate(pairwise([0, *offsets])):
        if not previous <= offset <= rows:
            raise ValueError(
                f"offsets must ascend from 0 or more to at most x's {rows} rows, "
                f"got {offset} at index {at}" + (f" after {previous}" if at else "")
            )


def _check_operands(x: Any, weight: Any, bias: Any) -> None:
    check_tensor("x", x, FLOATS)
    check_tensor("weight", weight, FLOATS, x.device)
    _check_plain("x", x)
    _check_plain("weight", weight)
    if weight.dtype is not x.dtype:
        raise TypeError(f"weight must have x's dtype, {x.dtype}, got {weight.dtype}")
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x.device)
        _check_plain("bias", bias)
        if bias.dtype not in (x.dtype, torch.float32):
            raise TypeError(f"bias must have x's dtype, {x.dtype}, or float32, got {bias.dtype}")


def _check_plain(name: str, tensor: Tensor) -> None:
    # Told by an attribute, since importing DTensor takes long and some builds of torch lack it.
    if hasattr(tensor, "device_mesh"):
        raise TypeError(
            f"{name} must be a plain tensor, got a DTensor: pass its full_tensor(), or its "
            "to_local() if it is sharded by rows of x or by output columns"
        )


def _call(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, out_dtype: Any
) -> Linear:
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise ValueError(f"bias must be {list(weight.shape[:-1])}, got {list(bias.shape)}")
    if out_dtype is None:
        out_dtype = x.dtype
    elif out_dtype is not x.dtype and out_dtype is not torch.float32:
        raise TypeError(
            f"out_dtype must be None, torch.float32 or the inputs' dtype ({x.dtype}), "
            f"got {out_dtype!r}"
        )
    return Linear(x, weight, contiguous(bias), contiguous(offsets), out_dtype)
