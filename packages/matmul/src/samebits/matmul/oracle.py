"""The same functions in plain PyTorch. On float64 inputs they are the exact answer."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight, bias)


def grouped_linear(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None
) -> Tensor:
    bounds = [0, *offsets.tolist(), len(x)]
    before, *groups, after = x.split([stop - start for start, stop in pairwise(bounds)])
    biases = [None] * len(weight) if bias is None else bias.unbind()
    results = map(linear, groups, weight.unbind(), biases)
    width = weight.shape[1]
    return torch.cat([x.new_zeros(len(before), width), *results, x.new_zeros(len(after), width)])
