"""A rank's part of a weight, and how a checkpoint's tensor is written to it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Shard(NamedTuple):
    """`tensor` holds `ranges` of the whole weight along `dim`, one after another."""

    tensor: Tensor
    whole_shape: tuple[int, ...]
    dim: int
    ranges: tuple[slice, ...]

    def write(self, piece: Tensor, start: int = 0) -> None:
        """`piece` is the whole weight from `start` along `dim`, and may end early."""
        filled = 0
        for held in self.ranges:
            first, last = max(held.start, start), min(held.stop, start + piece.shape[self.dim])
            if first < last:
                target = self.tensor.narrow(self.dim, filled + first - held.start, last - first)
                target.copy_(piece.narrow(self.dim, first - start, last - first))
            filled += length(held)

    def expert(self, index: int) -> "Shard":
        return Shard(self.tensor[index], self.whole_shape[1:], self.dim - 1, self.ranges)


def length(part: slice) -> int:
    return part.stop - part.start


class Shards(dict[tuple[nn.Module, str], Shard]):
    """Gives a model's parameters and buffers their memory, and holds them by module and name."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, module: nn.Module, name: str, dim: int, *ranges: slice) -> None:
        whole = getattr(module, name)
        shape = (*whole.shape[:dim], sum(map(length, ranges)), *whole.shape[dim + 1 :])
        self.assign(module, name, whole.new_zeros(shape, device=self.device), dim, *ranges)

    def allocate_whole(self, module: nn.Module, name: str) -> None:
        self.allocate(module, name, 0, slice(0, len(getattr(module, name))))

    def assign(self, module: nn.Module, name: str, part: Tensor, dim: int, *ranges: slice) -> None:
        self[module, name] = Shard(part, tuple(getattr(module, name).shape), dim, ranges)
        is_parameter = name in module._parameters
        setattr(module, name, nn.Parameter(part, requires_grad=False) if is_parameter else part)
