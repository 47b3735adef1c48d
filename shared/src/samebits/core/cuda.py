"""Calls the launchers of the CUDA extensions. samebits/launcher.h is the other side."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from samebits.core import recording
from samebits.core.layout import Rows

T = TypeVar("T")
Fields = dict[str, Any]  # a struct, by the names of its fields

# As `enum class Dtype` in samebits/types.h.
DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.bool: 5,
}


def launch(launcher: Callable[..., T], on: Tensor, /, **arguments: Any) -> T:
    """Calls an extension's launcher on the device of `on`, and the current stream there.

    A struct is a dict of its fields, and a pointer is a tensor. None is a null pointer, or a struct
    of zeros. A missing or unknown name raises a TypeError that names it.
    """
    device, recorder = on.get_device(), recording.current()
    launches = None if recorder is None else recorder.launches_on(device)
    recording.launch_count += 1
    stream = torch._C._cuda_getCurrentRawStream(device)
    return launcher(arguments, device, stream, launches)


def rows_fields(rows: Rows | None) -> Fields | None:
    """`struct Rows`."""
    if rows is None:
        return None
    return {
        "data": rows.tensor,
        "dtype": DTYPE_CODES[rows.tensor.dtype],
        "count": rows.rows,
        "width": rows.width,
        "inner": rows.inner,
        "middle": rows.middle,
        "inner_stride": rows.inner_stride,
        "middle_stride": rows.middle_stride,
        "outer_stride": rows.outer_stride,
    }


@cache
def multiprocessors(device_index: int) -> int:
    """For launch shapes only, never for bits. Without a GPU (index -1), an H100's count."""
    if device_index < 0:
        return 132
    return torch.cuda.get_device_properties(device_index).multi_processor_count


# The extensions of the 0.1.0 operators take positional tuples, which these three build.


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
