"""The gradients of v and w, and of the matrices that couple a chunk's rows.

With the residual R = w v - (decayed b k) S and U = inverse R:

    dR = inverse^T dU        d reads = dO U^T        d erases = -dR U^T
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from samebits.core.triton import Kernel
from samebits.linattn.triton import decays
from samebits.linattn.triton.features import Features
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


class InnerGradients(NamedTuple):
    of_residuals: Tensor
    # With one gate a head: strictly lower triangles, times their pairs' decays.
    # Else: symmetric, and stored by levels.
    of_reads: Tensor
    of_erases: Tensor
    # The diagonal of the reads has no decay. Kept apart, it can't drown a small gate gradient.
    of_own_reads: Tensor
    row_decays: Tensor | None  # with one gate a head: through each row, and after it


def value_gradients(
    x: Features,
    plan: Plan,
    scale: float,
    grads: Features,
    inverse: Tensor,
    updates: Tensor,
    of_output: Tensor,
) -> InnerGradients:
    """`grads.v` comes holding dU."""
    chunks, heads, rows, value_dim = updates.shape
    width = rows if x.g.ndim == 3 else STORED_WIDTH.value
    inner = InnerGradients(
        torch.empty_like(updates),
        inverse.new_empty((chunks, heads, rows, width)),
        inverse.new_empty((chunks, heads, rows, width)),
        inverse.new_empty((chunks, heads, rows), dtype=torch.float32),
        inverse.new_empty((chunks, heads, 2, rows), dtype=torch.float32) if x.g.ndim == 3 else None,
    )
    if chunks:
        _value_gradients(
            (chunks * heads,),
            v=view(x.v),
            g=view(x.g) if x.g.ndim == 3 else None,
            w=view(x.w),
            of_output=view(of_output),
            of_v=view(grads.v),
            of_w=view(grads.w),
            last_part=grads.w.shape[3] - 1,
            chunks=plan.chunks,
            heads=heads,
            scale=scale,
            inverses=inverse,
            updates=updates,
            **inner._asdict(),
            V=value_dim,
            CHANNEL_FACTORS=x.w.ndim == 4,
            num_stages=2,
        )
    return inner


@Kernel
def _value_gradients(
    v: View,
    g: View,
    w: View,
    of_output: View,
    of_v: View,
    of_w: View,
    last_part: tl.int32,
    chunks: tl.tensor,
    heads: tl.int32,
    scale: tl.float32,
    inverses: tl.tensor,
    updates: tl.tensor,
    of_residuals: tl.tensor,
    of_reads: tl.tensor,
    of_erases: tl.tensor,
    of_own_reads: tl.tensor,
    row_decays: tl.tensor,
    V: tl.constexpr,
    CHANNEL_FACTORS: tl.constexpr,
) -> None:
    """Grid: chunks x value heads."""
    block, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    chunk = load_chunk(chunks, tl.program_id(0) // heads)
    if chunk.count == 0:
        return
    row = tl.arange(0, CHUNK)
    transposed = tl.trans(load_block(inverses, block, row, row, CHUNK, CHUNK))
    reads, erases = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    of_beta = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, V, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        of_residual = tl.dot(transposed, load_rows(of_v, None, chunk, head, column, V))
        rounded = of_residual.to(transposed.dtype)
        store_block(of_residuals, block, row, column, rounded, CHUNK, V)
        factor = load_factors(w, None, chunk, head, column, V, CHANNEL_FACTORS)
        store_rows(of_v, chunk, head, column, of_residual * factor, V)
        value = load_rows(v, None, chunk, head, column, V).to(tl.float32)
        if CHANNEL_FACTORS:
            store_rows(of_w, chunk, head, column, of_residual * value, V)
        else:
            of_beta += tl.sum(rounded.to(tl.float32) * value, 1)  # as its terms through the keys
        update = tl.trans(load_block(updates, block, row, column, CHUNK, V))
        reads = tl.dot(load_rows(of_output, None, chunk, head, column, V), update, reads)
        erases = tl.dot(rounded, update, erases)
    if not CHANNEL_FACTORS:
        store_scalars(of_w, chunk, head, last_part, of_beta)

    reads *= scale
    own = tl.sum(tl.where(row[:, None] == row[None, :], reads, 0.0), 1)
    tl.store(of_own_reads + block * CHUNK + row, own)
    earlier = row[:, None] > row[None, :]
    if g is not None:
        through, after, _ = decays.head_exponents(load_scalars(g, None, chunk, head))
        tl.store(row_decays + 2 * block * CHUNK + row, tl.exp2(through))
        tl.store(row_decays + (2 * block + 1) * CHUNK + row, tl.exp2(after))
        pairs = decays.head_pair_decays(through)
        reads, erases = (
            tl.where(earlier, reads * pairs, 0.0),
            tl.where(earlier, erases * pairs, 0.0),
        )
        store_block(of_reads, block, row, row, reads, CHUNK, CHUNK)
        store_block(of_erases, block, row, row, -erases, CHUNK, CHUNK)
    else:
        store_levels(of_reads, block, tl.where(earlier, reads, tl.trans(reads)))
        store_levels(of_erases, block, -tl.where(earlier, erases, tl.trans(erases)))
