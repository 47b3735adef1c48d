"""The same function in plain PyTorch, in the inputs' dtype. The tests give it float64."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    if cu_seqlens is not None:
        offsets = cu_seqlens.tolist()
        parts = [x[..., start:end, :] for start, end in pairwise(offsets) if end > start]
        outputs = [causal_conv1d(part, weight, bias, activation=activation) for part in parts]
        return torch.cat([*outputs, x[..., offsets[-1] :, :] * 0], -2)
    channels, width = weight.shape
    padded = functional.pad(x.mT, (width - 1, 0))
    z = functional.conv1d(padded, weight[:, None], bias, groups=channels).mT
    return z if activation is None else functional.silu(z)
