"""What every backend implements: `normalize(call, out)` and `normalize_backward(call, out)`.

Both calls end in the same options.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import contiguous_like


class Normalize(NamedTuple):
    x: Tensor
    residual: Tensor | None
    gate: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    keeps_stats: bool  # for backward
    centred: bool  # LayerNorm
    sigmoid: bool  # the gate's activation, in place of SiLU
    eager: bool
    weight_offset: float
    weight_dtype: torch.dtype  # the weight and bias are rounded to it
    x_dtype: torch.dtype  # backward keeps the sum in x's place
    y_dtype: torch.dtype


class Normalized(NamedTuple):
    y: Tensor
    total: Tensor | None  # x + residual
    stats: Tensor | None  # float32 [rows, 1] of rstd; if centred, [rows, 2] with the mean


class NormalizeGrad(NamedTuple):
    x: Tensor  # the norm's input: the sum, where there was a residual
    gate: Tensor | None
    weight: Tensor | None
    stats: Tensor
    grad_y: Tensor
    grad_total: Tensor | None
    wants_weight: bool
    bias_dtype: torch.dtype | None  # None if the bias needs no gradient
    centred: bool
    sigmoid: bool
    eager: bool
    weight_offset: float
    weight_dtype: torch.dtype
    x_dtype: torch.dtype
    y_dtype: torch.dtype


class Gradients(NamedTuple):
    x: Tensor
    narrow_x: Tensor | None  # the same in `x_dtype`, where the sum's dtype is wider
    gate: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def eager_dtypes(call: Normalize | NormalizeGrad) -> tuple[torch.dtype, torch.dtype]:
    """What a value is rounded to before the weight, and after it. float32 rounds nothing."""
    if not call.eager:
        return torch.float32, torch.float32
    return call.x_dtype if call.y_dtype is torch.float32 else call.y_dtype, call.y_dtype


def allocate_normalized(call: Normalize, *given: Tensor) -> Normalized:
    x, total, stats = call.x, None, None
    y = given[0] if given else x.new_empty(x.shape, dtype=call.y_dtype)
    if call.residual is not None:
        total = given[1] if len(given) > 1 else contiguous_like(call.residual)
    if call.keeps_stats:
        stats = x.new_empty((x.numel() // x.shape[-1], 1 + call.centred), dtype=torch.float32)
    return Normalized(y, total, stats)


def allocate_gradients(call: NormalizeGrad) -> Gradients:
    x = call.x
    return Gradients(
        contiguous_like(x),
        None if x.dtype is call.x_dtype else x.new_empty(x.shape, dtype=call.x_dtype),
        None if call.gate is None else contiguous_like(call.gate),
        contiguous_like(call.weight) if call.wants_weight and call.weight is not None else None,
        None if call.bias_dtype is None else x.new_empty(x.shape[-1], dtype=call.bias_dtype),
    )
