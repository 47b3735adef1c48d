"""Describes a call's tensors to the kernels, and sizes their grids."""

from typing import Any

from torch import Tensor

from samebits.core.layout import VECTOR_BYTES, as_rows, starts_rows_on_vectors
from samebits.core.triton import next_power_of_2, rows_argument
from samebits.matmul.calls import (
    Grads,
    Linear,
    LinearGrad,
    Product,
    as_matrix,
    input_gradient_call,
    is_transposed,
)
from samebits.matmul.triton import tiles, tma
from samebits.matmul.triton.kernels import linear_kernel, sum_over_rows_kernel

_LARGEST_SIZE = 2**31 - 2**10  # the kernels count in int32, up to a tile past the end


def unsupported(call: Linear | LinearGrad) -> str | None:
    if max(call[0].shape[:-1].numel(), *call.weight.shape) > _LARGEST_SIZE:
        return f"M, N and K must be at most {_LARGEST_SIZE}"
    return None


def linear(call: Linear, out: Product) -> None:
    if out.result.numel() == 0:
        return
    if call.x.numel() == 0:  # an empty sum is that of one zero
        zeros = [t.new_zeros(*t.shape[:-1], 1) for t in (call.x, call.weight)]
        call = call._replace(x=zeros[0], weight=zeros[1])
    x, (n, k) = as_rows(call.x), call.weight.shape[-2:]
    m, transposed = x.rows, is_transposed(call.weight)
    weight = _with_unit_stride(call.weight.mT if transposed else call.weight)
    aligned, out_aligned = x.aligned and _is_aligned(weight), _is_aligned(out.result)

    experts = 1 if call.offsets is None else len(weight)
    groups = min(experts, m)
    group_rows = m if groups == 1 else -(-3 * m // (2 * groups))  # some are above the mean
    tile = tiles.choose_tile(
        tiles.Problem(
            group_rows, n, k, groups, weight.dtype, aligned and out_aligned, weight.get_device()
        )
    )
    operands = None
    if aligned and x.inner == m and tma.suits(tile, weight):
        block = (tile.block_k, tile.block_n) if transposed else (tile.block_n, tile.block_k)
        operands = tma.descriptors(
            (x.tensor.as_strided((m, k), (x.inner_stride, 1)), (tile.block_m, tile.block_k)),
            (weight if weight.ndim == 3 else weight[None], (1, *block)),
        )
    tiles_m = -(-m // tile.block_m)
    if call.offsets is not None:  # each offset may cut a tile in two
        tiles_m = min(tiles_m + experts + 1, m)
    linear_kernel(
        (tiles_m * -(-n // tile.block_n),),
        x=operands[0] if operands else rows_argument(x),
        weight=operands[1] if operands else weight,
        bias=call.bias,
        offsets=call.offsets,
        out=out.result,
        weight_stride=weight.stride(-2),
        expert_stride=weight.stride(0),
        experts=experts,
        m=m,
        n=n,
        k=k,
        TRANSPOSED=transposed,
        TMA=operands is not None,
        ALIGNED=aligned,
        OUT_ALIGNED=out_aligned,
        BLOCK_E=next_power_of_2(experts + 2),
        **_options(tile),
    )


def linear_backward(call: LinearGrad, out: Grads) -> None:
    if out.grad_x is not None:
        linear(input_gradient_call(call), Product(out.grad_x))
    if out.grad_weight is None and out.grad_bias is None:
        return
    upstream = _with_unit_stride(as_matrix(call.upstream))
    if call.x is not None and out.grad_weight is not None:
        x = _with_unit_stride(as_matrix(call.x))
        if is_transposed(call.weight):
            _sum_over_rows(x, upstream, call.offsets, out.grad_weight.mT)
        else:
            _sum_over_rows(upstream, x, call.offsets, out.grad_weight)
    if out.grad_bias is not None:
        _sum_over_rows(None, upstream, call.offsets, out.grad_bias.unsqueeze(-2))


def _sum_over_rows(a: Tensor | None, b: Tensor, offsets: Tensor | None, out: Tensor) -> None:
    """`a.T @ b`, or that of each group, into a contiguous `out`. None is a column of ones."""
    if out.numel() == 0 or len(b) == 0:
        out.zero_()
        return
    (m, n), groups = out.shape[-2:], out.shape[:-2].numel()
    aligned = _is_aligned(b) and (a is None or _is_aligned(a))
    tile = tiles.choose_tile(tiles.Problem(m, n, None, groups, b.dtype, aligned, b.get_device()))
    operands = None
    # A group's last step would load the next group's rows.
    if aligned and a is not None and offsets is None and tma.suits(tile, b):
        operands = tma.descriptors(
            (a, (tile.block_k, tile.block_m)), (b, (tile.block_k, tile.block_n))
        )
    sum_over_rows_kernel(
        (groups * -(-m // tile.block_m) * -(-n // tile.block_n),),
        a=operands[0] if operands else a,
        b=operands[1] if operands else b,
        offsets=offsets,
        out=out,
        a_stride=0 if a is None else a.stride(0),
        b_stride=b.stride(0),
        m=m,
        n=n,
        rows=len(b),
        TMA=operands is not None,
        ALIGNED=aligned,
        **_options(tile),
    )


def _options(tile: tiles.Tile) -> dict[str, Any]:
    return {
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        "num_warps": tile.num_warps,
        "num_stages": tile.num_stages,
        "maxnreg": 255,  # else ptxas may spill, to fit blocks that shared memory has no room for
    }


def _with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def _is_aligned(tensor: Tensor) -> bool:
    """Whether every row starts and ends on a vector boundary."""
    return starts_rows_on_vectors(tensor) and tensor.shape[-1] * tensor.itemsize % VECTOR_BYTES == 0
