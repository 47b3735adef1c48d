"""`rope` as a product of complex numbers. On float64 inputs it is the exact answer."""

import torch
from torch import Tensor


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    turned, rest = x.tensor_split([2 * cos.shape[-1]], -1)
    pairs = turned.unflatten(-1, (-1, 2)) if interleaved else turned.unflatten(-1, (2, -1)).mT
    product = torch.complex(*pairs.unbind(-1)) * torch.complex(cos, sin).unsqueeze(-2)
    pairs = torch.view_as_real(product)
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), rest], -1)
