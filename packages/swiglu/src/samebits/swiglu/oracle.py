"""The same functions in plain PyTorch, as models write them.

On float64 inputs they are the exact answer, and on 16-bit ones what `rounding="eager"` imitates.
"""

from typing import Any

import torch
from torch import Tensor


def silu(x: Tensor) -> Tensor:
    return torch.nn.functional.silu(x)


def swiglu(
    gate: Tensor,
    up: Tensor,
    *,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    limit: float | None = None,
    limit_after_silu: bool = False,
) -> Tensor:
    if limit is not None and not limit_after_silu:
        gate = _clamp(gate, None, limit)
    gate = silu(gate) if alpha == 1.0 else gate * torch.sigmoid(gate * alpha)
    if limit is not None:
        gate = _clamp(gate, None, limit) if limit_after_silu else gate
        up = _clamp(up, -limit, limit)
    return gate * (up + up_offset if up_offset else up)


def packed_swiglu(gate_up: Tensor, *, interleaved: bool = False, **options: Any) -> Tensor:
    gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if interleaved else gate_up.chunk(2, -1)
    return swiglu(gate, up, **options)


def _clamp(x: Tensor, low: float | None, high: float) -> Tensor:
    """A value at a limit keeps its gradient. With `clamp` alone, that follows torch's version."""
    clamped = x.clamp(low, high)
    return x.where(clamped == x, clamped)
