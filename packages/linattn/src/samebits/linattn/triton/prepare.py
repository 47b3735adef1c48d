"""Turns each chunk into the matrices of its step, whatever the rule. With S of K x V:

    U = updates + erasers S        O = queries S + scores U        S = decays S + keys^T U

Row t of `updates`, `erasers`, `queries` and `scores` has the same bits whatever rows follow it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.triton import Kernel
from samebits.linattn import contract
from samebits.linattn.triton import decays
from samebits.linattn.triton.features import Features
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

_THREE_PROGRAMS_AN_SM = 168  # registers


class Prepared(NamedTuple):
    """Each is `[chunks, HV, CHUNK, width]` in the inputs' dtype."""

    # Scaled, and decayed from the chunk's start. With one gate a head that is one factor a row,
    # so `queries` is q itself, unrounded, beside float32 `query_factors`.
    queries: Tensor
    query_factors: Tensor | None
    erasers: Tensor  # -inverse (b k, decayed from the chunk's start)
    keys: Tensor  # decayed to the chunk's end
    updates: Tensor  # inverse (w v)
    scores: Tensor  # scaled q_t . k_j, decayed from j to t, for j <= t
    inverse: Tensor  # of I + (b k)_t . k_j, decayed from j to t, for j < t
    decays: Tensor  # `[chunks, HV, K]` in float32


def prepare(
    x: Features,
    plan: Plan,
    scale: float,
    *,
    held: Features | None = None,
    with_updates: bool = True,
    with_inverse: bool = False,
) -> Prepared:
    """What isn't asked for is empty."""
    chunks, (heads, value_dim), key_dim = len(plan.chunks), x.v.shape[2:], x.k.shape[3]

    def blocks(width: int, wanted: bool = True) -> Tensor:
        return x.k.new_empty((chunks if wanted else 0, heads, contract.CHUNK, width))

    def floats(width: int) -> Tensor:
        return x.k.new_empty((chunks, heads, width), dtype=torch.float32)

    channel_gates = x.g.ndim == 4
    prepared = Prepared(
        queries=blocks(key_dim) if channel_gates else x.q,
        query_factors=None if channel_gates else floats(contract.CHUNK),
        erasers=blocks(key_dim),
        keys=blocks(key_dim),
        updates=blocks(value_dim, with_updates),
        scores=blocks(contract.CHUNK),
        inverse=blocks(contract.CHUNK, with_inverse),
        decays=floats(key_dim),
    )
    if chunks:
        _prepare(
            (chunks * heads,),
            **{name: view(rows) for name, rows in x._asdict().items()},
            **{f"held_{name}": held and pool_view(getattr(held, name)) for name in "kvgbw"},
            spans=decays.new_spans(x.g),
            chunks=plan.chunks,
            heads=heads,
            group=heads // x.k.shape[2],
            scale=scale,
            queries=prepared.queries if channel_gates else prepared.query_factors,
            erasers=prepared.erasers,
            keys=prepared.keys,
            updates=prepared.updates,
            scores=prepared.scores,
            inverses=prepared.inverse,
            totals=prepared.decays,
            with_updates=int(with_updates),
            with_inverse=int(with_inverse),
            K=key_dim,
            V=value_dim,
            CHANNEL_GATES=channel_gates,
            CHANNEL_FACTORS=x.b.ndim == 4,
            num_stages=1,
            maxnreg=None if channel_gates else _THREE_PROGRAMS_AN_SM,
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
    held_k: View,
    held_v: View,
    held_g: View,
    held_b: View,
    held_w: View,
    spans: tl.tensor,
    chunks: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    queries: tl.tensor,
    erasers: tl.tensor,
    keys: tl.tensor,
    updates: tl.tensor,
    scores: tl.tensor,
    inverses: tl.tensor,
    totals: tl.tensor,
    with_updates: tl.int32,
    with_inverse: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    CHANNEL_GATES: tl.constexpr,
    CHANNEL_FACTORS: tl.constexpr,
) -> None:
    """Grid: chunks x value heads. A program prepares one chunk of one head."""
    block, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    chunk, key_head = load_chunk(chunks, tl.program_id(0) // heads), head // group
    if chunk.count == 0:
        return
    dtype: tl.constexpr = keys.dtype.element_ty
    row = tl.arange(0, CHUNK)

    # Loaded first, so that their latency passes with that of q and k.
    if not CHANNEL_GATES:
        scalar_gates = load_scalars(g, held_g, chunk, head)
    if not CHANNEL_FACTORS:
        beta = load_scalars(b, held_b, chunk, head)[:, None]

    # What each row reads, and what it erases, of each earlier row's update.
    reads, erases = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for start in tl.range(0, K, COLUMNS, disable_licm=CHANNEL_GATES or held_k is not None):
        channel = start + tl.arange(0, COLUMNS)
        raw_query = load_rows(q, None, chunk, key_head, channel, K)
        raw_key = load_rows(k, held_k, chunk, key_head, channel, K)
        if CHANNEL_GATES:
            gates = decays.channel_gates(load_rows(g, held_g, chunk, head, channel, K))
            diagonal = row[:, None] == row[None, :]
            reads = tl.where(diagonal, tl.dot(raw_query, tl.trans(raw_key), reads), reads)
            erase_gate = load_rows(b, held_b, chunk, head, channel, K) if CHANNEL_FACTORS else None
            reads = _add_channel_pairs(reads, raw_query, raw_key, erase_gate, gates, spans)
        else:
            reads = tl.dot(raw_query, tl.trans(raw_key), reads)
            erases = tl.dot(raw_key, tl.trans(raw_key), erases)
    if CHANNEL_GATES:
        erases = tl.trans(reads) if CHANNEL_FACTORS else tl.trans(reads) * beta
    else:
        log_through, log_after, log_total = decays.head_exponents(scalar_gates)
        pairs = decays.head_pair_decays(log_through)
        reads, erases = reads * pairs, erases * pairs * beta
        tl.store(queries + block * CHUNK + row, tl.exp2(log_through) * scale)
    reads = tl.where(row[:, None] >= row[None, :], reads * scale, 0.0)
    store_block(scores, block, row, row, reads, CHUNK, CHUNK)
    inverse = invert(tl.where(row[:, None] > row[None, :], erases, 0.0), chunk.count, dtype)
    if with_inverse != 0:
        store_block(inverses, block, row, row, inverse, CHUNK, CHUNK)
    twice_inverse = (2 * inverse).to(dtype)

    # With held rows and channel factors, the addresses that are hoisted out of this loop spill.
    for start in tl.range(0, K, COLUMNS, disable_licm=held_k is not None):
        column = start + tl.arange(0, COLUMNS)
        if CHANNEL_GATES:
            gates = decays.channel_gates(load_rows(g, held_g, chunk, head, column, K))
            through, after = decays.channel_decays(spans, gates)
            total = tl.sum(tl.where(row[:, None] == CHUNK - 1, through, 0.0), 0)
            query = load_rows(q, None, chunk, key_head, column, K).to(tl.float32)
            store_block(queries, block, row, column, query * (through * scale), CHUNK, K)
        else:
            through, after = tl.exp2(log_through)[:, None], tl.exp2(log_after)[:, None]
            total = tl.exp2(log_total)
        tl.store(totals + block * K + column, total, mask=column < K)
        key = load_rows(k, held_k, chunk, key_head, column, K).to(tl.float32)
        store_block(keys, block, row, column, key * after, CHUNK, K)
        factor = load_factors(b, held_b, chunk, head, column, K, CHANNEL_FACTORS)
        half_eraser = key * (through * (-0.5 * factor))
        store_block(erasers, block, row, column, causal_dot(twice_inverse, half_eraser), CHUNK, K)

    if with_updates != 0:
        for start in range(0, V, COLUMNS):
            column_v = start + tl.arange(0, COLUMNS)
            value = load_rows(v, held_v, chunk, head, column_v, V).to(tl.float32)
            half_value = value * (
                0.5 * load_factors(w, held_w, chunk, head, column_v, V, CHANNEL_FACTORS)
            )
            store_block(
                updates, block, row, column_v, causal_dot(twice_inverse, half_value), CHUNK, V
            )


@triton.jit
def _add_channel_pairs(
    total: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    erase_gate: tl.tensor,
    gates: tl.tensor,
    spans: tl.tensor,
) -> tl.tensor:
    """Adds these channels' share of both matrices, with one product a level: for j < t,
    `q_t . k_j` goes to [t, j], and `(b k)_t . k_j` to [j, t]. Both are decayed from j to t."""
    row = tl.arange(0, CHUNK)[:, None]
    for level in tl.range(LEVELS, disable_licm=erase_gate is not None):
        decay, later = decays.level_decays(spans, gates, level), (row >> level & 1) != 0
        if erase_gate is not None:
            # XOR with zero. Otherwise ptxas keeps q in float32 outside the loop, and spills.
            bits = query.to(tl.int16, bitcast=True) ^ tl.cast(level >> 3, tl.int16)
            query = bits.to(key.dtype, bitcast=True)
        right = key.to(tl.float32) * decay
        left = tl.where(later, query.to(tl.float32) * decay, right).to(key.dtype)
        if erase_gate is not None:
            right = tl.where(later, right * erase_gate.to(tl.float32), right)
        right = right.to(key.dtype)
        total = tl.where(level_pairs(level), tl.dot(left, tl.trans(right), total), total)
    return total
