"""Describes operands to TMA, which from sm_90 on feeds a large tile faster than pointers do."""

from functools import cache

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.core.layout import VECTOR_BYTES
from samebits.matmul.triton.tiles import Tile

_SMALLEST_TILE = 64 * 64  # a smaller one gains less than its descriptors cost the host
_LARGEST_STRIDE = 2**39  # in 16-bit elements


def suits(tile: Tile, operand: Tensor) -> bool:
    large = tile.block_m * tile.block_n >= _SMALLEST_TILE
    return large and operand.itemsize == 2 and _has_tma(operand.get_device())


def descriptors(*blocked: tuple[Tensor, tuple[int, ...]]) -> list[TensorDescriptor] | None:
    """One for each aligned tensor and its block's shape, or None if TMA can't read them all."""
    if not all(_is_readable(tensor) for tensor, _ in blocked):
        return None
    if blocked[0][0].is_cuda:  # making a descriptor needs a context, which a new thread lacks
        torch.cuda.set_device(blocked[0][0].device)
    return [TensorDescriptor.from_tensor(tensor, list(block)) for tensor, block in blocked]


def _is_readable(tensor: Tensor) -> bool:
    *strides, _ = tensor.stride()
    return all(
        tensor.shape[-1] <= stride < _LARGEST_STRIDE and 2 * stride % VECTOR_BYTES == 0
        for stride in strides
    )


@cache
def _has_tma(device: int) -> bool:
    """Without a GPU (index -1), as on an H100."""
    return device < 0 or torch.cuda.get_device_capability(device) >= (9, 0)
