"""The reference's `a @ b.T + bias`: each product and sum is rounded to float32, k ascending.

A library's product picks its order by shape. So this one is written out: in PyTorch for any device,
and with the same bits in csrc/cpu, which is used where it was built.
"""

import importlib
import importlib.util
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from samebits.core.cuda import DTYPE_CODES

_EXTENSION = "samebits.matmul._cpu"
CPU_KERNELS: list[Callable[..., None]] = (
    importlib.import_module(_EXTENSION).kernels if importlib.util.find_spec(_EXTENSION) else []
)


def multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`a` is `[M, K]` and `b` `[N, K]`. `bias` and `out` are contiguous."""
    if out.numel() == 0:
        return
    if not (CPU_KERNELS and out.is_cpu):
        _multiply_in_pytorch(a, b, bias, out)
        return
    bias = None if bias is None else bias.float()
    CPU_KERNELS[0](
        a.data_ptr(),
        a.stride(),
        b.data_ptr(),
        b.stride(),
        DTYPE_CODES[a.dtype],
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
        out.dtype is torch.float32,
        out.shape,
        a.shape[1],
        torch.get_num_threads(),
    )


def _multiply_in_pytorch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    room = 2**17 if out.is_cpu else 2**26  # elements: a CPU's cache; enough to hide launches
    width = min(len(b), room // 32)
    height = min(len(a), room // width)
    depth = room // (height * width)
    for row, column in product(range(0, len(a), height), range(0, len(b), width)):
        rows, columns = slice(row, row + height), slice(column, column + width)
        total = torch.zeros_like(out[rows, columns], dtype=torch.float32)
        for left, right in zip(a[rows].T.split(depth), b[columns].T.split(depth), strict=True):
            for term in _widened(left)[:, :, None] * _widened(right)[:, None, :]:
                total += term
        out[rows, columns] = total if bias is None else total + bias[columns]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.contiguous().float()
