"""The Triton backend: one product kernel, whose logits pass through a bounded workspace."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.triton import Kernel
from samebits.logprob import triton as logprob
from samebits.logprob.linear.calls import Logits, Project
from samebits.logprob.linear.chunks import aligned
from samebits.logprob.linear.unfused import Unfused

# (rows, columns, depth) of a tile. None follows the number of rows.
NARROW_TILE, FLOAT32_TILE = (128, 256, 64), (128, 64, 16)
_BAND = tl.constexpr(16)  # tiles of rows that run together, and stay in L2


def project(call: Project, out: Logits) -> None:
    if out.logits.numel():
        a, b = aligned(call.hidden), aligned(call.weight).T
        _launch(a, b, out.logits, call.bias, call.logit_scale, resume=False)


def multiply(a: Tensor, b: Tensor, out: Tensor, resume: bool = False) -> None:
    _launch(a, b, out, None, 1.0, resume)


def _launch(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, scale: float, resume: bool
) -> None:
    rows, columns, depth = FLOAT32_TILE if a.dtype == torch.float32 else NARROW_TILE
    out_aligned = out.stride(0) % 8 == 0  # then a row has room up to a multiple of 8
    if not out_aligned:  # an address for each element needs registers
        columns = 64
    _product(
        (triton.cdiv(out.shape[0], rows) * triton.cdiv(out.shape[1], columns),),
        a=a,
        b=b,
        out=out,
        a_stride=max(a.stride()),
        b_stride=max(b.stride()),
        out_stride=out.stride(0),
        height=out.shape[0],
        width=out.shape[1],
        depth=a.shape[1],
        bias=bias,
        scale=scale,
        RESUME=resume,
        A_TRANSPOSED=a.stride(1) != 1,
        B_TRANSPOSED=b.stride(1) != 1,
        OUT_ALIGNED=out_aligned,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth,
        num_warps=8,
        num_stages=3,
    )


@triton.jit
def _tile(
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
def _product(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_stride: tl.int64,
    b_stride: tl.int64,
    out_stride: tl.int64,
    height: tl.int32,
    width: tl.int32,
    depth: tl.int32,
    bias: tl.tensor,
    scale: tl.float32,
    RESUME: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    OUT_ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid: tiles, in bands of rows. A program writes one tile of `(a @ b + bias) * scale`."""
    per_band = _BAND * tl.cdiv(width, COLUMNS)
    first, within = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    band = tl.minimum(tl.cdiv(height, ROWS) - first, _BAND)
    row = (first + within % band) * ROWS + tl.arange(0, ROWS)
    column = within // band * COLUMNS + tl.arange(0, COLUMNS)

    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    if RESUME:  # clamping the rows needs fewer registers than masking them
        clamped = tl.minimum(row, height - 1)
        earlier, _ = _tile(out, out_stride, clamped, column, height, width, False, OUT_ALIGNED)
        sums = tl.load(earlier, mask=column[None, :] < tl.cdiv(width, 8) * 8)
    for step in range(tl.cdiv(depth, DEPTH)):
        k = step * DEPTH + tl.arange(0, DEPTH)
        left, in_a = _tile(a, a_stride, row, k, height, depth, A_TRANSPOSED, True)
        right, in_b = _tile(b, b_stride, k, column, depth, width, B_TRANSPOSED, True)
        left, right = tl.load(left, mask=in_a, other=0.0), tl.load(right, mask=in_b, other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + column, mask=column < width)[None, :]
    target, inside = _tile(out, out_stride, row, column, height, width, False, OUT_ALIGNED)
    tl.store(target, sums * scale, mask=inside)


_STEPS = Unfused(project, multiply, logprob)
summarize, merge = _STEPS.summarize, _STEPS.merge
project_backward, score_backward = _STEPS.project_backward, _STEPS.score_backward
