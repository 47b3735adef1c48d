"""The gradients of q, k, g and b, for one block of key channels at a time.

A term `x_t y_j decay(j, t)` adds its gradient to that of row t's cumulative gate, and subtracts it
from row j's. Both use the same rounded operands, so they cancel exactly outside the span from j to
t.
"""

import triton
import triton.language as tl
from torch import Tensor

from samebits.core.assembly import check_assembly
from samebits.core.triton import Kernel
from samebits.linattn.triton import decays
from samebits.linattn.triton.dv import IntraGradients
from samebits.linattn.triton.inputs import Inputs
from samebits.linattn.triton.levels import LEVELS, load_level
from samebits.linattn.triton.plan import Plan, load_chunk
from samebits.linattn.triton.tiles import (
    CHUNK,
    COLUMNS,
    View,
    load_block,
    load_factors,
    load_rows,
    load_scalars,
    store_rows,
    store_scalars,
    view,
)

_FROM_START, _TO_END = tl.constexpr(0), tl.constexpr(1)


def key_block_size(x: Inputs) -> int:
    """The key channels of one program. With channel gates, registers hold only half as many."""
    half = COLUMNS.value // 2
    return half if x.g.ndim == 4 or x.k.shape[3] <= half else COLUMNS.value


def dqkg(
    x: Inputs,
    plan: Plan,
    scale: float,
    grads: Inputs,
    intra: IntraGradients,
    states: Tensor,
    grad_states: Tensor,
    v_new: Tensor,
    grad_output: Tensor,
) -> None:
    chunks, heads, value_dim, key_dim = states.shape
    if chunks:
        binary = _dqkg(
            (chunks * heads * triton.cdiv(key_dim, key_block_size(x)),),
            **{name: view(getattr(x, name)) for name in "qkgb"},
            **{f"grad_{name}": view(getattr(grads, name)) for name in "qkgb"},
            **intra._asdict(),
            grad_output=view(grad_output),
            states=states,
            grad_states=grad_states,
            v_new=v_new,
            span_masks=decays.new_span_masks(x.g),
            chunks=plan.chunks,
            heads=heads,
            group=heads // x.k.shape[2],
            scale=scale,
            K=key_dim,
            V=value_dim,
            BK=key_block_size(x),
            CHANNEL_GATES=x.g.ndim == 4,
            GDN2=x.b.ndim == 4,
            num_stages=1,
        )
        check_assembly(binary)  # it mixes operands of two widths


@Kernel
def _dqkg(
    q: View,
    k: View,
    g: View,
    b: View,
    grad_q: View,
    grad_k: View,
    grad_g: View,
    grad_b: View,
    grad_residuals: tl.tensor,
    grad_a_qk: tl.tensor,
    grad_a_kk: tl.tensor,
    grad_a_qk_diagonal: tl.tensor,
    row_decays: tl.tensor,
    grad_output: View,
    states: tl.tensor,
    grad_states: tl.tensor,
    v_new: tl.tensor,
    span_masks: tl.tensor,
    chunks: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    CHANNEL_GATES: tl.constexpr,
    GDN2: tl.constexpr,
) -> None:
    """Grid: chunks x value heads x blocks of key channels."""
    PARTS: tl.constexpr = (K + BK - 1) // BK
    pair, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    block, head, chunk = pair.to(tl.int64), pair % heads, load_chunk(chunks, pair // heads)
    if chunk.count == 0:
        return
    row, column = tl.arange(0, CHUNK), part * BK + tl.arange(0, BK)

    query = load_rows(q, None, chunk, head // group, column, K)
    key = load_rows(k, None, chunk, head // group, column, K)
    if CHANNEL_GATES:
        gates = decays.channel_gates(load_rows(g, None, chunk, head, column, K))
    else:
        gates = row_decays + 2 * block * CHUNK

    # Three parts, so that registers hold the products of one at a time. First, the terms through
    # the next state.
    zero = tl.zeros((CHUNK, BK), tl.float32)
    dk, grad_total = zero, _by_gate(zero, CHANNEL_GATES)
    for start in range(0, V, CHUNK):
        state = load_block(states, block, start + row, column, V, K).to(tl.float32)
        grad_state = load_block(grad_states, block, start + row, column, V, K)
        grad_total += _by_gate(state * grad_state.to(tl.float32), CHANNEL_GATES)
        dk = tl.dot(load_block(v_new, block, row, start + row, CHUNK, V), grad_state, dk)
    from_start, to_end = (
        _decays(gates, span_masks, _FROM_START),
        _decays(gates, span_masks, _TO_END),
    )
    dk *= to_end
    # No gate lies between the last row and the next state.
    write_terms = _by_gate(key.to(tl.float32) * dk, CHANNEL_GATES)
    write_terms = tl.where(row[:, None] < chunk.count - 1, write_terms, 0.0)
    # For every row, `from_start * to_end` is the whole chunk's decay.
    grad_last_cumsum = tl.sum(tl.fma(grad_total, from_start * to_end, write_terms), 0)
    grad_cumsum = tl.where(row[:, None] == CHUNK - 1, grad_last_cumsum[None, :], 0.0) - write_terms

    # Second, the terms through the output: q times the state, and a_qk.
    dq = zero
    # Only here, and for GDN's usual heads, are there registers to load ahead.
    STAGES: tl.constexpr = 3 if K == 128 and V == 128 and not CHANNEL_GATES else 1
    for start in tl.range(0, V, CHUNK, num_stages=STAGES):
        state = load_block(states, block, start + row, column, V, K)
        dq = tl.dot(load_rows(grad_output, None, chunk, head, start + row, V), state, dq)
    dq *= _decays(gates, span_masks, _FROM_START) * scale
    dq, dk, grad_cumsum = _add_intra_terms(
        grad_a_qk, block, query, key, gates, span_masks, dq, dk, grad_cumsum
    )
    grad_diagonal = tl.load(grad_a_qk_diagonal + block * CHUNK + row)[:, None]
    store_rows(grad_q, chunk, head, column, tl.fma(grad_diagonal, key.to(tl.float32), dq), K)
    dk = tl.fma(grad_diagonal, query.to(tl.float32), dk)

    # Third, the terms through the residual: k_erase, which is b k, times the state, and a_kk.
    grad_k_erase = zero
    for start in range(0, V, CHUNK):
        state = load_block(states, block, start + row, column, V, K)
        grad_k_erase = tl.dot(
            load_block(grad_residuals, block, row, start + row, CHUNK, V), state, grad_k_erase
        )
    grad_k_erase *= -_decays(gates, span_masks, _FROM_START)
    factor = load_factors(b, None, chunk, head, column, K, GDN2)
    k_erase = (key.to(tl.float32) * factor).to(tl.float32 if CHANNEL_GATES else key.dtype)
    grad_k_erase, dk, grad_cumsum = _add_intra_terms(
        grad_a_kk, block, k_erase, key, gates, span_masks, grad_k_erase, dk, grad_cumsum
    )
    factor = load_factors(b, None, chunk, head, column, K, GDN2)
    store_rows(grad_k, chunk, head, column, tl.fma(factor, grad_k_erase, dk), K)

    if GDN2:
        store_rows(grad_b, chunk, head, column, key.to(tl.float32) * grad_k_erase, K)
    else:
        store_scalars(grad_b, chunk, head, part, tl.sum(key.to(tl.float32) * grad_k_erase, 1))
    if CHANNEL_GATES:
        gate = load_rows(g, None, chunk, head, column, K).to(tl.float32)
        store_rows(grad_g, chunk, head, column, _gate_gradient(grad_cumsum, gate), K)
    else:
        gate = load_scalars(g, None, chunk, head)
        store_scalars(grad_g, chunk, head, part, _gate_gradient(tl.sum(grad_cumsum, 1), gate))


@triton.jit
def _by_gate(terms: tl.tensor, CHANNEL_GATES: tl.constexpr) -> tl.tensor:
    """Adds up the columns that share a gate."""
    return terms if CHANNEL_GATES else tl.sum(terms, 1, keep_dims=True)


@triton.jit
def _decays(gates: tl.tensor, span_masks: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """`gates` is a tile of channel gates, or for a scalar gate the address of the rows' decays."""
    if span_masks is None:
        decay = tl.load(gates + WHICH * CHUNK + tl.arange(0, CHUNK)[:, None])
    else:
        decay = decays.level_decays(span_masks, gates, LEVELS + WHICH)
    return decay


@triton.jit
def _add_intra_terms(
    matrices: tl.tensor,
    block: tl.tensor,
    x: tl.tensor,
    key: tl.tensor,
    gates: tl.tensor,
    span_masks: tl.tensor,
    dx: tl.tensor,
    dk: tl.tensor,
    grad_cumsum: tl.tensor,
) -> tl.tuple:
    """Adds the gradients of the terms `x_t . key_j` to dx and dk. Adds what those and all of dx
    give the cumulative gates to `grad_cumsum`."""
    row = tl.arange(0, CHUNK)
    if span_masks is None:
        matrix = load_block(matrices, block, row, row, CHUNK, CHUNK)
        errors = tl.where(row[:, None] < row[None, :], matrix, 0.0)  # see `IntraGradients`
        matrix -= errors
        dx = tl.dot(tl.trans(errors), key, tl.dot(matrix, key, dx))
        as_earlier = tl.dot(errors, x, tl.dot(tl.trans(matrix), x))
        grad_cumsum += _by_gate(x.to(tl.float32) * dx - key.to(tl.float32) * as_earlier, False)
        dk += as_earlier
    else:
        # By levels. The matrix is symmetric, so one product serves both rows of a pair.
        grad_cumsum = tl.fma(x.to(tl.float32), dx, grad_cumsum)
        for level in tl.range(LEVELS, disable_licm=True):
            decay = decays.level_decays(span_masks, gates, level)
            later = (row[:, None] >> level & 1).to(tl.float32)
            earlier = 1.0 - later
            operand = (tl.where(later != 0, x, key.to(x.dtype)).to(tl.float32) * decay).to(
                key.dtype
            )
            grad_operand = tl.dot(load_level(matrices, block, level), operand)
            grad_cumsum = tl.fma(
                operand.to(tl.float32) * grad_operand, later - earlier, grad_cumsum
            )
            grad_operand *= decay
            dx, dk = tl.fma(grad_operand, later, dx), tl.fma(grad_operand, earlier, dk)
    return dx, dk, grad_cumsum


@triton.jit
def _gate_gradient(grad_cumsum: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """A reverse cumulative sum: a gate counts for its own row and every later one."""
    return tl.where(gate <= decays.GATE_FLOOR, 0.0, tl.cumsum(grad_cumsum, 0, reverse=True))
