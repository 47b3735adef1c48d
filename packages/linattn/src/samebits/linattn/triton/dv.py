"""The gradients of v and w, and of a_qk and a_kk.

With residual = w v - (decayed b k) S, and v_new = inverse residual:

    grad_residual = inverse^T grad_v_new
    grad_a_qk = grad_output v_new^T        grad_a_kk = -grad_residual v_new^T
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.triton import Kernel
from samebits.linattn.triton import decays
from samebits.linattn.triton.inputs import Inputs
from samebits.linattn.triton.levels import STORED_WIDTH, store_levels
from samebits.linattn.triton.plan import Plan, load_chunk
from samebits.linattn.triton.tiles import (
    CHUNK,
    COLUMNS,
    View,
    load_block,
    load_factors,
    load_rows,
    load_scalars,
    store_block,
    store_rows,
    store_scalars,
    view,
)


class IntraGradients(NamedTuple):
    grad_residuals: Tensor
    # For a scalar gate: strictly lower triangles, times each pair's decay. The upper ones
    # hold their rounding errors, transposed, which a repeated key would magnify in the gate's
    # gradient. For channel gates: symmetric, and stored by `store_levels`.
    grad_a_qk: Tensor
    grad_a_kk: Tensor
    # a_qk's diagonal has no decay. Kept apart, its rounding error can't drown a small gate
    # gradient.
    grad_a_qk_diagonal: Tensor
    row_decays: Tensor | None  # for a scalar gate: from the start, and to the end


def dv(
    x: Inputs,
    plan: Plan,
    scale: float,
    grads: Inputs,
    inverse: Tensor,
    v_new: Tensor,
    grad_output: Tensor,
) -> IntraGradients:
    """On entry, `grads.v` holds the gradient of v_new."""
    chunks, heads, rows, value_dim = v_new.shape
    width = rows if x.g.ndim == 3 else STORED_WIDTH.value
    intra = IntraGradients(
        torch.empty_like(v_new),
        inverse.new_empty((chunks, heads, rows, width)),
        inverse.new_empty((chunks, heads, rows, width)),
        inverse.new_empty((chunks, heads, rows), dtype=torch.float32),
        inverse.new_empty((chunks, heads, 2, rows), dtype=torch.float32) if x.g.ndim == 3 else None,
    )
    if chunks:
        _dv(
            (chunks * heads,),
            v=view(x.v),
            g=view(x.g) if x.g.ndim == 3 else None,
            w=view(x.w),
            grad_output=view(grad_output),
            grad_v=view(grads.v),
            grad_w=view(grads.w),
            last_part=grads.w.shape[3] - 1,
            chunks=plan.chunks,
            heads=heads,
            scale=scale,
            inverses=inverse,
            v_new=v_new,
            **intra._asdict(),
            V=value_dim,
            GDN2=x.w.ndim == 4,
            num_stages=3 if x.g.ndim == 3 and value_dim == 128 else 2,
        )
    return intra


@Kernel
def _dv(
    v: View,
    g: View,
    w: View,
    grad_output: View,
    grad_v: View,
    grad_w: View,
    last_part: tl.int32,
    chunks: tl.tensor,
    heads: tl.int32,
    scale: tl.float32,
    inverses: tl.tensor,
    v_new: tl.tensor,
    grad_residuals: tl.tensor,
    grad_a_qk: tl.tensor,
    grad_a_kk: tl.tensor,
    grad_a_qk_diagonal: tl.tensor,
    row_decays: tl.tensor,
    V: tl.constexpr,
    GDN2: tl.constexpr,
) -> None:
    """Grid: chunks x value heads."""
    block, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    chunk = load_chunk(chunks, tl.program_id(0) // heads)
    if chunk.count == 0:
        return
    row = tl.arange(0, CHUNK)
    transposed = tl.trans(load_block(inverses, block, row, row, CHUNK, CHUNK))
    grad_qk, grad_kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    grad_beta = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, V, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        grad_residual = tl.dot(transposed, load_rows(grad_v, None, chunk, head, column, V))
        rounded = grad_residual.to(transposed.dtype)
        store_block(grad_residuals, block, row, column, rounded, CHUNK, V)
        factor = load_factors(w, None, chunk, head, column, V, GDN2)
        store_rows(grad_v, chunk, head, column, grad_residual * factor, V)
        value = load_rows(v, None, chunk, head, column, V).to(tl.float32)
        if GDN2:
            store_rows(grad_w, chunk, head, column, grad_residual * value, V)
        else:
            grad_beta += tl.sum(rounded.to(tl.float32) * value, 1)  # rounded as in dqkg, to cancel
        v_new_tile = tl.trans(load_block(v_new, block, row, column, CHUNK, V))
        grad_qk = tl.dot(load_rows(grad_output, None, chunk, head, column, V), v_new_tile, grad_qk)
        grad_kk = tl.dot(rounded, v_new_tile, grad_kk)
    if not GDN2:
        store_scalars(grad_w, chunk, head, last_part, grad_beta)

    grad_qk *= scale
    grad_diagonal = tl.sum(tl.where(row[:, None] == row[None, :], grad_qk, 0.0), 1)
    tl.store(grad_a_qk_diagonal + block * CHUNK + row, grad_diagonal)
    earlier = row[:, None] > row[None, :]
    if g is not None:
        from_start, to_end, _ = decays.scalar_log_decays(load_scalars(g, None, chunk, head))
        tl.store(row_decays + 2 * block * CHUNK + row, tl.exp2(from_start))
        tl.store(row_decays + (2 * block + 1) * CHUNK + row, tl.exp2(to_end))
        pairs = decays.scalar_pair_decays(from_start)
        grad_qk, grad_kk = (
            tl.where(earlier, grad_qk * pairs, 0.0),
            tl.where(earlier, grad_kk * pairs, 0.0),
        )
        grad_qk = _with_rounding_errors(grad_qk, transposed.dtype)
        grad_kk = _with_rounding_errors(-grad_kk, transposed.dtype)
        store_block(grad_a_qk, block, row, row, grad_qk, CHUNK, CHUNK)
        store_block(grad_a_kk, block, row, row, grad_kk, CHUNK, CHUNK)
    else:
        store_levels(grad_a_qk, block, tl.where(earlier, grad_qk, tl.trans(grad_qk)))
        store_levels(grad_a_kk, block, -tl.where(earlier, grad_kk, tl.trans(grad_kk)))


@triton.jit
def _with_rounding_errors(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds a strictly lower triangle, and puts what that loses into the upper one."""
    rounded = lower.to(dtype)
    return rounded + tl.trans((lower - rounded.to(tl.float32)).to(dtype))
