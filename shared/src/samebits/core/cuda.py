"""Turns tensors into the plain values that the extensions take: see samebits/binding.h."""

from functools import cache

import torch
from torch import Tensor

from samebits.core.layout import Rows

# As `enum class Dtype` in samebits/types.h.
DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.bool: 5,
}


def pointer(tensor: Tensor | None) -> int:
    """The caller keeps the tensor alive until the launch is queued."""
    return 0 if tensor is None else tensor.data_ptr()


def rows_struct(rows: Rows | None) -> tuple[int, ...]:
    """`struct Rows`. None has a null pointer."""
    if rows is None:
        return (0,) * 9
    return (rows.tensor.data_ptr(), DTYPE_CODES[rows.tensor.dtype], *rows[1:])


def stream_struct(tensor: Tensor) -> tuple[int, int]:
    """`struct Stream`: the tensor's device, and the current stream there."""
    index = tensor.get_device()
    return index, torch._C._cuda_getCurrentRawStream(index)


@cache
def multiprocessors(device_index: int) -> int:
    """For launch shapes only, never for bits. Without a GPU (index -1), an H100's count."""
    if device_index < 0:
        return 132
    return torch.cuda.get_device_properties(device_index).multi_processor_count
