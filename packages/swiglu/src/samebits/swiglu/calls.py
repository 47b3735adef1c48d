"""What every backend implements: `activate(call, out)` and `activate_backward(call, out)`.

Both calls end in the same options.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import contiguous_like


class Activate(NamedTuple):
    gate: Tensor  # holds up as well if `packed`
    up: Tensor | None  # None if `packed`, and for SiLU alone
    packed: bool = False
    interleaved: bool = False
    float32_result: bool = False
    eager: bool = False
    alpha: float = 1.0
    up_offset: float = 0.0
    limit: float = math.inf
    limit_after_silu: bool = False


class Activation(NamedTuple):
    result: Tensor


class ActivateGrad(NamedTuple):
    gate: Tensor
    up: Tensor | None
    upstream: Tensor  # has the result's shape and dtype
    wants_gate: bool
    wants_up: bool
    packed: bool
    interleaved: bool
    float32_result: bool
    eager: bool
    alpha: float
    up_offset: float
    limit: float
    limit_after_silu: bool


class Grads(NamedTuple):
    grad_gate: Tensor | None
    grad_up: Tensor | None


def is_variant(call: Activate | ActivateGrad) -> bool:
    return call.alpha != 1.0 or call.up_offset != 0.0 or call.limit != math.inf


def result_layout(call: Activate) -> tuple[tuple[int, ...], torch.dtype]:
    """Its shape and dtype."""
    shape = tuple(call.gate.shape)
    if call.packed:
        shape = (*shape[:-1], shape[-1] // 2)
    return shape, torch.float32 if call.float32_result else call.gate.dtype


def allocate_activation(call: Activate, *given: Tensor) -> Activation:
    if given:
        return Activation(*given)
    shape, dtype = result_layout(call)
    return Activation(call.gate.new_empty(shape, dtype=dtype))


def allocate_grads(call: ActivateGrad) -> Grads:
    return Grads(
        contiguous_like(call.gate) if call.wants_gate else None,
        contiguous_like(call.gate) if call.wants_up else None,
    )
