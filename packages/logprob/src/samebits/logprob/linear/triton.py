"""The Triton backend: one GEMM kernel, whose logits pass through a bounded workspace."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.triton import Kernel
from samebits.logprob import triton as logprob
from samebits.logprob.linear.calls import Logits, Project
from samebits.logprob.linear.chunks import aligned
from samebits.logprob.linear.unfused import Unfused

# (BLOCK_M, BLOCK_N, BLOCK_K). None of them depends on the number of rows.
HALF_TILE, FLOAT32_TILE = (128, 256, 64), (128, 64, 16)
GROUP_M = tl.constexpr(16)  # tiles of rows that run together, so that they stay in L2


def project(call: Project, out: Logits) -> None:
    if out.logits.numel():
        a, b = aligned(call.hidden), aligned(call.weight).T
        _launch(a, b, out.logits, call.bias, call.logit_scale, resume=False)


def multiply(a: Tensor, b: Tensor, out: Tensor, resume: bool = False) -> None:
    _launch(a, b, out, None, 1.0, resume)


def _launch(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, scale: float, resume: bool
) -> None:
    block_m, block_n, block_k = FLOAT32_TILE if a.dtype == torch.float32 else HALF_TILE
    out_aligned = out.stride(0) % 8 == 0  # then a row has room up to a multiple of 8
    if not out_aligned:  # an address for each element needs registers
        block_n = 64
    _gemm(
        (triton.cdiv(out.shape[0], block_m) * triton.cdiv(out.shape[1], block_n),),
        a=a,
        b=b,
        out=out,
        a_stride=max(a.stride()),
        b_stride=max(b.stride()),
        out_stride=out.stride(0),
        m=out.shape[0],
        n=out.shape[1],
        k=a.shape[1],
        bias=bias,
        scale=scale,
        RESUME=resume,
        A_TRANSPOSED=a.stride(1) != 1,
        B_TRANSPOSED=b.stride(1) != 1,
        OUT_ALIGNED=out_aligned,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=8,
        num_stages=3,
    )


@triton.jit
def _tile_pointers(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """A tile's addresses and mask. ALIGNED rows have room to the next multiple of 8 elements."""
    row, column = row[:, None], column[None, :]
    if TRANSPOSED:
        row, column, height, width = column, row, width, height
    starts = matrix + row.to(tl.int64) * stride
    if ALIGNED:
        starts, width = tl.multiple_of(starts, (16, 16)), tl.cdiv(width, 8) * 8
    return starts + column, (row < height) & (column < width)


@Kernel
def _gemm(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_stride: tl.int64,
    b_stride: tl.int64,
    out_stride: tl.int64,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    bias: tl.tensor,
    scale: tl.float32,
    RESUME: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    OUT_ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: one program a tile of `(a @ b + bias) * scale`, GROUP_M rows of tiles at a time.

    With RESUME, the accumulator starts from `out`.
    """
    per_group = GROUP_M * tl.cdiv(n, BLOCK_N)
    first_m, in_group = tl.program_id(0) // per_group * GROUP_M, tl.program_id(0) % per_group
    group_m = tl.minimum(tl.cdiv(m, BLOCK_M) - first_m, GROUP_M)
    row = (first_m + in_group % group_m) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = in_group // group_m * BLOCK_N + tl.arange(0, BLOCK_N)

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if RESUME:  # clamping the rows needs fewer registers than masking them
        clamped = tl.minimum(row, m - 1)
        partial, _ = _tile_pointers(out, out_stride, clamped, column, m, n, False, OUT_ALIGNED)
        acc = tl.load(partial, mask=column[None, :] < tl.cdiv(n, 8) * 8)
    for step in range(tl.cdiv(k, BLOCK_K)):
        inner = step * BLOCK_K + tl.arange(0, BLOCK_K)
        a_pointers, in_a = _tile_pointers(a, a_stride, row, inner, m, k, A_TRANSPOSED, True)
        b_pointers, in_b = _tile_pointers(b, b_stride, inner, column, k, n, B_TRANSPOSED, True)
        a_tile = tl.load(a_pointers, mask=in_a, other=0.0)
        b_tile = tl.load(b_pointers, mask=in_b, other=0.0)
        acc = tl.dot(a_tile, b_tile, acc, input_precision="ieee")

    if bias is not None:
        acc += tl.load(bias + column, mask=column < n)[None, :]
    target, inside = _tile_pointers(out, out_stride, row, column, m, n, False, OUT_ALIGNED)
    tl.store(target, acc * scale, mask=inside)


_STEPS = Unfused(project, multiply, logprob)
summarize, merge = _STEPS.summarize, _STEPS.merge
project_backward, score_backward = _STEPS.project_backward, _STEPS.score_backward
