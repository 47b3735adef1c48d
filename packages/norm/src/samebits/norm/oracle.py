"""The same functions in plain PyTorch, in the inputs' dtype."""

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Tensor:
    y = functional.rms_norm(x, x.shape[-1:], _scale(weight, weight_offset), eps)
    return y if bias is None else y + bias


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], _scale(weight, weight_offset), bias, eps)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, None, eps, weight_offset), total


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    activation: str = "silu",
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Tensor:
    factor = torch.sigmoid(gate) if activation == "sigmoid" else functional.silu(gate)
    return rms_norm(x, weight, None, eps, weight_offset) * factor


def _scale(weight: Tensor | None, offset: float) -> Tensor | None:
    return weight + offset if weight is not None and offset else weight
