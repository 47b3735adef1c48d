"""Refuses input by its values, also where they can't be read."""

import torch
from torch import Tensor


def can_read(x: Tensor) -> bool:
    """False in a compiled graph and while a CUDA graph is captured."""
    if torch.compiler.is_compiling() or x.is_meta:
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def refuse_if(is_wrong: Tensor, message: str) -> None:
    """Raises ValueError, or in a graph fails an assertion on the device."""
    if not can_read(is_wrong):
        torch._assert_async(~is_wrong, message)
    elif is_wrong:
        raise ValueError(message)
