"""The gradients of q, k, g and b, a block of key channels at a time.

A term `x_t y_j decay(j, t)` adds its gradient to row t's sum of gates, and takes it from row j's.
Both sides use the same rounded operands, so the two cancel outside the span from j to t.
"""

import triton
import triton.language as tl
from torch import Tensor

from samebits.core.assembly import check_assembly
from samebits.core.triton import Kernel
from samebits.linattn.triton import decays
from samebits.linattn.triton.features import Features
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
from samebits.linattn.triton.value_gradients import InnerGradients

_THROUGH, _AFTER = tl.constexpr(0), tl.constexpr(1)


def key_block(x: Features) -> int:
    """The channels of a program. With a gate for each, registers hold only half as many."""
    half = COLUMNS.value // 2
    return half if x.g.ndim == 4 or x.k.shape[3] <= half else COLUMNS.value


def key_gradients(
    x: Features,
    plan: Plan,
    scale: float,
    grads: Features,
    inner: InnerGradients,
    states: Tensor,
    of_states: Tensor,
    updates: Tensor,
    of_output: Tensor,
) -> None:
    chunks, heads, value_dim, key_dim = states.shape
    if chunks:
        binary = _key_gradients(
            (chunks * heads * triton.cdiv(key_dim, key_block(x)),),
            **{name: view(getattr(x, name)) for name in "qkgb"},
            **{f"of_{name}": view(getattr(grads, name)) for name in "qkgb"},
            **inner._asdict(),
            of_output=view(of_output),
            states=states,
            of_states=of_states,
            updates=updates,
            spans=decays.new_spans(x.g),
            chunks=plan.chunks,
            heads=heads,
            group=heads // x.k.shape[2],
            scale=scale,
            K=key_dim,
            V=value_dim,
            BK=key_block(x),
            CHANNEL_GATES=x.g.ndim == 4,
            CHANNEL_FACTORS=x.b.ndim == 4,
            num_stages=1,
        )
        check_assembly(binary)  # it mixes operands of two widths


@Kernel
def _key_gradients(
    q: View,
    k: View,
    g: View,
    b: View,
    of_q: View,
    of_k: View,
    of_g: View,
    of_b: View,
    of_residuals: tl.tensor,
    of_reads: tl.tensor,
    of_erases: tl.tensor,
    of_own_reads: tl.tensor,
    row_decays: tl.tensor,
    of_output: View,
    states: tl.tensor,
    of_states: tl.tensor,
    updates: tl.tensor,
    spans: tl.tensor,
    chunks: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    CHANNEL_GATES: tl.constexpr,
    CHANNEL_FACTORS: tl.constexpr,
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

    # Three stages, so that registers hold one's products at a time. First the next state.
    zero = tl.zeros((CHUNK, BK), tl.float32)
    dk, of_total = zero, _by_gate(zero, CHANNEL_GATES)
    for start in range(0, V, CHUNK):
        state = load_block(states, block, start + row, column, V, K).to(tl.float32)
        of_state = load_block(of_states, block, start + row, column, V, K)
        of_total += _by_gate(state * of_state.to(tl.float32), CHANNEL_GATES)
        dk = tl.dot(load_block(updates, block, row, start + row, CHUNK, V), of_state, dk)
    through, after = _decays(gates, spans, _THROUGH), _decays(gates, spans, _AFTER)
    dk *= after
    # No gate lies between the last row and the next state.
    written = _by_gate(key.to(tl.float32) * dk, CHANNEL_GATES)
    written = tl.where(row[:, None] < chunk.count - 1, written, 0.0)
    # Every row's `through * after` is the whole chunk's decay.
    of_last = tl.sum(tl.fma(of_total, through * after, written), 0)
    of_sums = tl.where(row[:, None] == CHUNK - 1, of_last[None, :], 0.0) - written

    # The reads, of the first state and of earlier rows.
    dq = zero
    for start in range(0, V, CHUNK):
        state = load_block(states, block, start + row, column, V, K)
        dq = tl.dot(load_rows(of_output, None, chunk, head, start + row, V), state, dq)
    dq *= _decays(gates, spans, _THROUGH) * scale
    dq, dk, of_sums = _pairs(of_reads, block, query, key, gates, spans, dq, dk, of_sums)
    own = tl.load(of_own_reads + block * CHUNK + row)[:, None]
    store_rows(of_q, chunk, head, column, tl.fma(own, key.to(tl.float32), dq), K)
    dk = tl.fma(own, query.to(tl.float32), dk)

    # The erases, likewise. e is b k.
    de = zero
    for start in range(0, V, CHUNK):
        state = load_block(states, block, start + row, column, V, K)
        de = tl.dot(load_block(of_residuals, block, row, start + row, CHUNK, V), state, de)
    de *= -_decays(gates, spans, _THROUGH)
    factor = load_factors(b, None, chunk, head, column, K, CHANNEL_FACTORS)
    eraser = (key.to(tl.float32) * factor).to(tl.float32 if CHANNEL_GATES else key.dtype)
    de, dk, of_sums = _pairs(of_erases, block, eraser, key, gates, spans, de, dk, of_sums)
    factor = load_factors(b, None, chunk, head, column, K, CHANNEL_FACTORS)
    store_rows(of_k, chunk, head, column, tl.fma(factor, de, dk), K)

    if CHANNEL_FACTORS:
        store_rows(of_b, chunk, head, column, key.to(tl.float32) * de, K)
    else:
        store_scalars(of_b, chunk, head, part, tl.sum(key.to(tl.float32) * de, 1))
    if CHANNEL_GATES:
        gate = load_rows(g, None, chunk, head, column, K).to(tl.float32)
        store_rows(of_g, chunk, head, column, _gate_gradient(of_sums, gate), K)
    else:
        gate = load_scalars(g, None, chunk, head)
        store_scalars(of_g, chunk, head, part, _gate_gradient(tl.sum(of_sums, 1), gate))


@triton.jit
def _by_gate(terms: tl.tensor, CHANNEL_GATES: tl.constexpr) -> tl.tensor:
    """Adds up the columns that share a gate."""
    return terms if CHANNEL_GATES else tl.sum(terms, 1, keep_dims=True)


@triton.jit
def _decays(gates: tl.tensor, spans: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """`gates` is a tile of channel gates, or without spans, the address of the rows' decays."""
    if spans is None:
        decay = tl.load(gates + WHICH * CHUNK + tl.arange(0, CHUNK)[:, None])
    else:
        decay = decays.level_decays(spans, gates, LEVELS + WHICH)
    return decay


@triton.jit
def _pairs(
    matrices: tl.tensor,
    block: tl.tensor,
    x: tl.tensor,
    key: tl.tensor,
    gates: tl.tensor,
    spans: tl.tensor,
    dx: tl.tensor,
    dk: tl.tensor,
    of_sums: tl.tensor,
) -> tl.tuple:
    """Adds the terms `x_t . key_j` to dx and dk, and those and all of dx to the gates' sums."""
    row = tl.arange(0, CHUNK)
    if spans is None:
        matrix = load_block(matrices, block, row, row, CHUNK, CHUNK)
        dx, as_earlier = tl.dot(matrix, key, dx), tl.dot(tl.trans(matrix), x)
        of_sums += _by_gate(x.to(tl.float32) * dx - key.to(tl.float32) * as_earlier, False)
        dk += as_earlier
    else:
        # By levels. The matrix is symmetric, so one product serves both rows of a pair.
        of_sums = tl.fma(x.to(tl.float32), dx, of_sums)
        for level in tl.range(LEVELS, disable_licm=True):
            decay = decays.level_decays(spans, gates, level)
            later = (row[:, None] >> level & 1).to(tl.float32)
            earlier = 1.0 - later
            operand = (tl.where(later != 0, x, key.to(x.dtype)).to(tl.float32) * decay).to(
                key.dtype
            )
            of_operand = tl.dot(load_level(matrices, block, level), operand)
            of_sums = tl.fma(operand.to(tl.float32) * of_operand, later - earlier, of_sums)
            of_operand *= decay
            dx, dk = tl.fma(of_operand, later, dx), tl.fma(of_operand, earlier, dk)
    return dx, dk, of_sums


@triton.jit
def _gate_gradient(of_sums: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """A gate is in the sums of its own row and of every later one."""
    return tl.where(gate <= decays.GATE_FLOOR, 0.0, tl.cumsum(of_sums, 0, reverse=True))
