"""The CUDA backend: describes each product to the kernels in csrc/, and sizes their grids."""

import importlib

import torch
from torch import Tensor

from samebits.core.cuda import DTYPE_CODES, Fields, launch, multiprocessors
from samebits.core.layout import VECTOR_BYTES
from samebits.matmul import cuda_tiles
from samebits.matmul.calls import (
    Grads,
    Linear,
    LinearGrad,
    Product,
    as_matrix,
    input_gradient_call,
    is_transposed,
)
from samebits.matmul.cuda_tiles import Layout, Problem, Tile

_C = importlib.import_module("samebits.matmul._C")

_LARGEST_SIZE = 2**30  # kMaxRaggedRows; the kernels count in int32
_VECTOR = VECTOR_BYTES // 2  # in 16-bit elements
_STRIDED_CTAS_PER_SM = 8


def unsupported(call: Linear | LinearGrad) -> str | None:
    if max(call[0].shape[:-1].numel(), *call.weight.shape) > _LARGEST_SIZE:
        return f"M, N and K must be at most {_LARGEST_SIZE}"
    return None


def linear(call: Linear, out: Product) -> None:
    _multiply(_rows(call.x), call.weight, out.result, call.bias, call.offsets, over_rows=False)


def linear_backward(call: LinearGrad, out: Grads) -> None:
    upstream = _rows(call.upstream)
    if out.grad_x is not None:
        linear(input_gradient_call(call._replace(upstream=upstream)), Product(out.grad_x))
    if call.x is not None and out.grad_weight is not None:
        a, b, target = upstream.T, _rows(call.x).T, out.grad_weight
        if is_transposed(call.weight):
            a, b, target = b, a, target.mT
        _multiply(a, b, target, None, call.offsets, over_rows=True)
    if out.grad_bias is not None and out.grad_bias.numel() > 0:
        launch(
            _C.sum_rows,
            upstream,
            x=_operand(upstream.T),
            dtype=DTYPE_CODES[upstream.dtype],
            rows=upstream.shape[0],
            columns=upstream.shape[1],
            offsets=_offsets(call.offsets),
            out=out.grad_bias,
        )


def _multiply(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, offsets: Tensor | None, over_rows: bool
) -> None:
    """`a @ b.mT + bias`. Offsets cut a's rows; or k, in a sum `over_rows` of two transposes."""
    if out.numel() == 0:
        return
    (m, k), n = a.shape, b.shape[-2]
    groups = 1 if offsets is None else len(offsets) - 1
    sms = multiprocessors(a.get_device())
    if over_rows:
        problem = Problem(m, n, -(-k // groups), groups, False, sms)
    else:
        groups = min(groups, m)
        problem = Problem(-(-m // groups), n, k, groups, offsets is not None, sms)

    layout: Layout
    tma_a = _tma_operand(a, k_major=not over_rows)
    if over_rows:
        layout, tma_b = "mn,mn", _tma_operand(b, k_major=False)
    elif tma_b := _tma_operand(b, k_major=True):
        layout = "k,k"
    else:
        layout, tma_b = "k,mn", _tma_operand(b, k_major=False)
    if tma_a and tma_b:
        launcher, operands = _C.multiply, {"a": tma_a, "b": tma_b}
        tile = cuda_tiles.choose_tile(problem, layout)
        resident = sms // tile.cluster_size
    else:
        launcher, operands = _C.multiply_strided, {"a": _operand(a), "b": _operand(b)}
        tile = cuda_tiles.choose_strided_tile(problem, a.dtype is torch.float32)
        resident = sms * _STRIDED_CTAS_PER_SM

    product = operands | {
        "dtype": DTYPE_CODES[a.dtype],
        "m": m,
        "n": n,
        "k": k,
        "offsets": _offsets(offsets),
        "offsets_cut_k": over_rows and offsets is not None,
        "bias": bias,
        "bias_dtype": DTYPE_CODES[a.dtype if bias is None else bias.dtype],
        "out": out,
        "out_dtype": DTYPE_CODES[out.dtype],
    }
    launch(launcher, a, product=product, plan=_plan(problem, tile, resident))


def _plan(problem: Problem, tile: Tile, resident: int) -> Fields:
    """`struct Plan`, given how many clusters can run at once."""
    count = resident if problem.ragged else cuda_tiles.cluster_tiles(problem, tile)
    return tile._asdict() | {
        "clusters": min(count, resident),
        "group_m": cuda_tiles.band_height(problem, tile),
    }


def _rows(tensor: Tensor) -> Tensor:
    """An activation as a matrix. It is copied if only its layout keeps TMA from reading it."""
    matrix = as_matrix(tensor)
    could_be_read = matrix.itemsize == 2 and matrix.shape[1] % _VECTOR == 0 and matrix.numel() > 0
    if could_be_read and _tma_operand(matrix, k_major=True) is None:
        return matrix.clone(memory_format=torch.contiguous_format)
    return matrix


def _operand(tensor: Tensor) -> Fields:
    """`struct Operand`, of `[m or n, k]` or a batch of them."""
    group_stride, mn_stride, k_stride = (0, *tensor.stride())[-3:]
    return {
        "data": tensor,
        "group_stride": group_stride,
        "mn_stride": mn_stride,
        "k_stride": k_stride,
    }


def _tma_operand(tensor: Tensor, k_major: bool) -> Fields | None:
    """The same, or None if TMA can't read it with that dimension contiguous."""
    if tensor.itemsize != 2 or tensor.numel() == 0 or tensor.data_ptr() % VECTOR_BYTES:
        return None
    fields = _operand(tensor)
    groups, mn, k = (1, *tensor.shape)[-3:]
    inner, outer = ("k_stride", "mn_stride") if k_major else ("mn_stride", "k_stride")
    columns, rows = (k, mn) if k_major else (mn, k)
    # A dimension of size 1 may have any stride, and is given one that TMA takes.
    if columns == 1:
        fields[inner] = 1
    if rows == 1:
        fields[outer] = -(-columns // _VECTOR) * _VECTOR
    if groups == 1:
        fields["group_stride"] = fields[outer]
    strides = fields[outer], fields["group_stride"]
    readable = fields[inner] == 1 and all(s >= columns and s % _VECTOR == 0 for s in strides)
    return fields if readable else None


def _offsets(offsets: Tensor | None) -> Fields | None:
    if offsets is None:
        return None
    return {"data": offsets, "dtype": DTYPE_CODES[offsets.dtype], "groups": len(offsets) - 1}
