"""The same functions in plain PyTorch, independent of the contract. Give them float64 inputs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def adaln(
    x: Tensor,
    modulation: Tensor,
    index: Tensor | None = None,
    *,
    sublayer: int = 0,
    eps: float = 1e-6,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    if modulation.ndim == 4:
        shift, scale, gate = modulation.unbind(2)[3 * sublayer : 3 * sublayer + 3]
        return modulate(x, scale, shift, index, eps=eps), gate
    rows = modulation[:, None]
    if index is not None:
        rows = torch.where(index[..., None] == 0, rows[: len(x)], rows[len(x) :])
    shift, scale, gate = rows.chunk(3, -1)
    return functional.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift, gate


def modulate(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    index: Tensor | None = None,
    *,
    norm: str = "layer",
    weight: Tensor | None = None,
    eps: float = 1e-6,
    **_: Any,
) -> Tensor:
    normalise = functional.layer_norm if norm == "layer" else functional.rms_norm
    y = normalise(x, x.shape[-1:], weight, eps=eps) * (1 + _rows(scale, index, x))
    return y if shift is None else y + _rows(shift, index, x)


def gated_residual(
    residual: Tensor, branch: Tensor, gate: Tensor, index: Tensor | None = None, **_: Any
) -> Tensor:
    return residual + _rows(gate, index, branch) * branch


def gated_residual_modulate(
    residual: Tensor,
    branch: Tensor,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    index: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    x = gated_residual(residual, branch, gate, index)
    return x, modulate(x, scale, shift, index, **options)


def _rows(table: Tensor, index: Tensor | None, x: Tensor) -> Tensor:
    if table.ndim == 2:
        return table[:, None] if index is None else table[index.long()]
    if index is not None:
        return table[torch.arange(len(x), device=x.device)[:, None], index.long()]
    if table.shape[1] in (1, x.shape[1]):
        return table
    return table.repeat_interleave(x.shape[1] // table.shape[1], 1)
