"""What the Triton and CUDA backends share: their domain, and the shape of backward's grid."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from samebits.norm.calls import Gradients, Normalize, NormalizeGrad
from samebits.norm.contract import MIN_PADDED, fold_count, padded

MAX_WIDTH = 16384  # one block holds a row in its registers
MAX_ROWS = 2**31 - 2**20  # a row's number, plus a step to the next, fits an int32
BLOCK_COLUMNS = 4096  # a block of backward takes as many folds as make this many columns


def why_too_large(call: Normalize | NormalizeGrad) -> str | None:
    width = call.x.shape[-1]
    if width > MAX_WIDTH:
        return f"H is {width}, and the kernels take at most {MAX_WIDTH}"
    if (rows := call.x.numel() // width) > MAX_ROWS:
        return f"x has {rows} rows, and the kernels take at most {MAX_ROWS}"
    return None


@cache
def shared_memory(device_index: int) -> int:
    """The bytes that a block may have. Without a GPU (index -1), an H100's."""
    if device_index < 0:
        return 227 * 1024
    properties: Any = torch.cuda.get_device_properties(device_index)  # torch's stub lacks the field
    return properties.shared_memory_per_block_optin


class FoldGrid:
    """Each block adds neighbouring folds into one row of partial sums. It changes no bit."""

    def __init__(self, x: Tensor) -> None:
        self.width = x.shape[-1]
        self.folds = fold_count(self.width)
        self.folds_per_block = max(1, BLOCK_COLUMNS // padded(max(self.width, MIN_PADDED)))
        self.blocks = -(-min(x.numel() // self.width, self.folds) // self.folds_per_block)

    def partials_of(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        return grad.new_empty((self.blocks, self.width), dtype=torch.float32)


def fill_gradients_without_rows(out: Gradients) -> None:
    for grad in (out.weight, out.bias):
        if grad is not None:
            grad.zero_()
