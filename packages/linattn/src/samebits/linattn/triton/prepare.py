"""Turns each chunk into the matrices of its step, which are the same for every rule.

With a state S of K x V:

    v_new = wy_v + wy_k S      O = q_decayed S + a_qk v_new      S = decays S + k_decayed^T v_new

wy_k and wy_v are the WY representation: FLA's -w and u. Row t of them, of q_decayed and of a_qk has
the same bits whatever rows follow it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.triton import Kernel
from samebits.linattn import contract
from samebits.linattn.triton import decays
from samebits.linattn.triton.inputs import Inputs
from samebits.linattn.triton.inverse import invert
from samebits.linattn.triton.levels import LEVELS, level_pairs
from samebits.linattn.triton.overflow import causal_dot
from samebits.linattn.triton.plan import Plan, load_chunk
from samebits.linattn.triton.tiles import (
    CHUNK,
    COLUMNS,
    View,
    load_factors,
    load_rows,
    load_scalars,
    pool_view,
    store_block,
    view,
)

_REGISTERS = 168  # for GDN's usual heads, so that three programs fit on an SM


class Prepared(NamedTuple):
    """Each is `[chunks, HV, CHUNK, width]` in the inputs' dtype."""

    # q times the scale, decayed from the chunk's start. For a scalar gate that is one float32
    # factor for each row, `q_scale`, and `q_decayed` is q itself.
    q_decayed: Tensor
    q_scale: Tensor | None
    wy_k: Tensor  # -inverse (b k, decayed from the chunk's start)
    k_decayed: Tensor  # decayed to the chunk's end
    wy_v: Tensor  # inverse (w v)
    a_qk: Tensor  # scaled q_t . k_j, decayed from j to t, for j <= t
    inverse: Tensor  # of I + a_kk, where a_kk is (b k)_t . k_j, decayed from j to t, for j < t
    decays: Tensor  # `[chunks, HV, K]` in float32


def prepare(
    x: Inputs,
    plan: Plan,
    scale: float,
    *,
    cached: Inputs | None = None,
    with_wy_v: bool = True,
    with_inverse: bool = False,
) -> Prepared:
    """`wy_v` and `inverse` are empty unless asked for."""
    chunks, (heads, value_dim), key_dim = len(plan.chunks), x.v.shape[2:], x.k.shape[3]

    def blocks(width: int, wanted: bool = True) -> Tensor:
        return x.k.new_empty((chunks if wanted else 0, heads, contract.CHUNK, width))

    def floats(width: int) -> Tensor:
        return x.k.new_empty((chunks, heads, width), dtype=torch.float32)

    channel_gates = x.g.ndim == 4
    usual_gdn = key_dim == 128 and not channel_gates
    loads_ahead = usual_gdn and cached is None and x.k.dtype is torch.bfloat16  # others would spill
    prepared = Prepared(
        q_decayed=blocks(key_dim) if channel_gates else x.q,
        q_scale=None if channel_gates else floats(contract.CHUNK),
        wy_k=blocks(key_dim),
        k_decayed=blocks(key_dim),
        wy_v=blocks(value_dim, with_wy_v),
        a_qk=blocks(contract.CHUNK),
        inverse=blocks(contract.CHUNK, with_inverse),
        decays=floats(key_dim),
    )
    if chunks:
        _prepare(
            (chunks * heads,),
            **{name: view(rows) for name, rows in x._asdict().items()},
            **{f"cached_{name}": cached and pool_view(getattr(cached, name)) for name in "kvgbw"},
            span_masks=decays.new_span_masks(x.g),
            chunks=plan.chunks,
            heads=heads,
            group=heads // x.k.shape[2],
            scale=scale,
            q_decayed=prepared.q_decayed if channel_gates else prepared.q_scale,
            wy_k=prepared.wy_k,
            k_decayed=prepared.k_decayed,
            wy_v=prepared.wy_v,
            a_qk=prepared.a_qk,
            inverses=prepared.inverse,
            totals=prepared.decays,
            with_wy_v=int(with_wy_v),
            with_inverse=int(with_inverse),
            K=key_dim,
            V=value_dim,
            CHANNEL_GATES=channel_gates,
            GDN2=x.b.ndim == 4,
            num_stages=3 if loads_ahead else 1,
            maxnreg=_REGISTERS if usual_gdn else None,
        )
    return prepared


@Kernel
def _prepare(
    q: View,
    k: View,
    v: View,
    g: View,
    b: View,
    w: View,
    cached_k: View,
    cached_v: View,
    cached_g: View,
    cached_b: View,
    cached_w: View,
    span_masks: tl.tensor,
    chunks: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    q_decayed: tl.tensor,  # or q_scale, for a scalar gate
    wy_k: tl.tensor,
    k_decayed: tl.tensor,
    wy_v: tl.tensor,
    a_qk: tl.tensor,
    inverses: tl.tensor,
    totals: tl.tensor,
    with_wy_v: tl.int32,
    with_inverse: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    CHANNEL_GATES: tl.constexpr,
    GDN2: tl.constexpr,
) -> None:
    """Grid: chunks x value heads. A program prepares one chunk of one head."""
    block, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    chunk, key_head = load_chunk(chunks, tl.program_id(0) // heads), head // group
    if chunk.count == 0:
        return
    dtype: tl.constexpr = k_decayed.dtype.element_ty
    row = tl.arange(0, CHUNK)

    # Loaded first, so that their latency passes with that of q and k.
    if not CHANNEL_GATES:
        scalar_gates = load_scalars(g, cached_g, chunk, head)
        beta = load_scalars(b, cached_b, chunk, head)[:, None]

    # The variants that spill without `_keep_narrow`. No bit depends on these.
    NARROW_Q: tl.constexpr = GDN2 or cached_k is not None
    NARROW_K: tl.constexpr = cached_k is not None and (not GDN2 or K < 128)

    # With channel gates, qk's upper triangle holds the transpose of kk at first.
    qk, kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for start in tl.range(0, K, COLUMNS, disable_licm=CHANNEL_GATES or cached_k is not None):
        channel = start + tl.arange(0, COLUMNS)
        raw_query = load_rows(q, None, chunk, key_head, channel, K)
        raw_key = load_rows(k, cached_k, chunk, key_head, channel, K)
        if CHANNEL_GATES:
            gates = decays.channel_gates(load_rows(g, cached_g, chunk, head, channel, K))
            diagonal = row[:, None] == row[None, :]
            qk = tl.where(diagonal, tl.dot(raw_query, tl.trans(raw_key), qk), qk)
            erase_gate = load_rows(b, cached_b, chunk, head, channel, K) if GDN2 else None
            qk = _add_channel_intra(
                qk, raw_query, raw_key, erase_gate, gates, span_masks, NARROW_Q, NARROW_K
            )
        else:
            qk = tl.dot(raw_query, tl.trans(raw_key), qk)
            kk = tl.dot(raw_key, tl.trans(raw_key), kk)
    if CHANNEL_GATES:
        kk = tl.trans(qk)
        if not GDN2:
            kk *= load_scalars(b, cached_b, chunk, head)[:, None]
    else:
        log_from_start, log_to_end, log_total = decays.scalar_log_decays(scalar_gates)
        pairs = decays.scalar_pair_decays(log_from_start)
        qk, kk = qk * pairs, kk * pairs * beta
        tl.store(q_decayed + block * CHUNK + row, tl.exp2(log_from_start) * scale)
    qk = tl.where(row[:, None] >= row[None, :], qk * scale, 0.0)
    store_block(a_qk, block, row, row, qk, CHUNK, CHUNK)
    inverse = invert(tl.where(row[:, None] > row[None, :], kk, 0.0), chunk.count, dtype)
    if with_inverse != 0:
        store_block(inverses, block, row, row, inverse, CHUNK, CHUNK)
    twice_inverse = (2 * inverse).to(dtype)

    # With cached rows, the addresses that would be hoisted out of this loop spill.
    for start in tl.range(0, K, COLUMNS, disable_licm=cached_k is not None):
        column = start + tl.arange(0, COLUMNS)
        if CHANNEL_GATES:
            gates = decays.channel_gates(load_rows(g, cached_g, chunk, head, column, K))
            from_start, to_end = decays.channel_decays(span_masks, gates)
            total = tl.sum(tl.where(row[:, None] == CHUNK - 1, from_start, 0.0), 0)
            query = load_rows(q, None, chunk, key_head, column, K).to(tl.float32)
            store_block(q_decayed, block, row, column, query * (from_start * scale), CHUNK, K)
        else:
            from_start, to_end = tl.exp2(log_from_start)[:, None], tl.exp2(log_to_end)[:, None]
            total = tl.exp2(log_total)
        tl.store(totals + block * K + column, total, mask=column < K)
        key = load_rows(k, cached_k, chunk, key_head, column, K).to(tl.float32)
        store_block(k_decayed, block, row, column, key * to_end, CHUNK, K)
        factor = load_factors(b, cached_b, chunk, head, column, K, GDN2)
        half_k_erase = key * (from_start * (-0.5 * factor))
        store_block(wy_k, block, row, column, causal_dot(twice_inverse, half_k_erase), CHUNK, K)

    if with_wy_v != 0:
        for start in range(0, V, COLUMNS):
            column_v = start + tl.arange(0, COLUMNS)
            value = load_rows(v, cached_v, chunk, head, column_v, V).to(tl.float32)
            half_value = value * (0.5 * load_factors(w, cached_w, chunk, head, column_v, V, GDN2))
            store_block(wy_v, block, row, column_v, causal_dot(twice_inverse, half_value), CHUNK, V)


@triton.jit
def _add_channel_intra(
    total: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    erase_gate: tl.tensor,
    gates: tl.tensor,
    span_masks: tl.tensor,
    NARROW_Q: tl.constexpr,
    NARROW_K: tl.constexpr,
) -> tl.tensor:
    """Adds these channels' share of both matrices, with one product a level: for j < t,
    `q_t . k_j` goes to [t, j], and `(b k)_t . k_j` to [j, t]. Both are decayed from j to t."""
    row = tl.arange(0, CHUNK)[:, None]
    for level in tl.range(LEVELS, disable_licm=NARROW_Q):
        decay, later = decays.level_decays(span_masks, gates, level), (row >> level & 1) != 0
        if NARROW_Q:
            query = _keep_narrow(query, level)
        if NARROW_K:
            key = _keep_narrow(key, level)
        right = key.to(tl.float32) * decay
        left = tl.where(later, query.to(tl.float32) * decay, right).to(key.dtype)
        if erase_gate is not None:
            right = tl.where(later, right * erase_gate.to(tl.float32), right)
        right = right.to(key.dtype)
        total = tl.where(level_pairs(level), tl.dot(left, tl.trans(right), total), total)
    return total


@triton.jit
def _keep_narrow(x: tl.tensor, level: tl.tensor) -> tl.tensor:
    """x, XORed with a zero that depends on the loop. Otherwise ptxas widens x to float32 before the
    loop, and spills."""
    bits = x.to(tl.int16, bitcast=True) ^ tl.cast(level >> 3, tl.int16)
    return bits.to(x.dtype, bitcast=True)
