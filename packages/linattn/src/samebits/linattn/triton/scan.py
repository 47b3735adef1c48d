"""Carries the state through a sequence's prepared chunks, and its gradient back through them.

A program keeps some rows of the V x K state in registers, so every product here is the transpose of
the one in `prepare`, with the state on the left.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.layout import VECTOR_BYTES
from samebits.core.triton import Kernel
from samebits.linattn.contract import CHUNK as CHUNK_SIZE
from samebits.linattn.triton.overflow import drop_overflow, is_finite
from samebits.linattn.triton.plan import Plan, chunk_of, fill_value, load_sequence
from samebits.linattn.triton.prepare import Prepared
from samebits.linattn.triton.tiles import (
    CHUNK,
    View,
    block_for,
    load_block,
    load_rows,
    store_block,
    store_rows,
    view,
)

_PIPELINE_BYTES = 220 * 1024


class _Program(NamedTuple):
    """The part of a call that one program of the forward scan computes."""

    sequence: Any
    heads: Any
    head: Any
    key_head: Any
    value: Any  # the channels of its state's rows
    key: Any  # and of their columns


class _Operands(NamedTuple):
    """The fields of `Prepared`, inside a kernel."""

    q_decayed: Any
    q_scale: Any
    wy_k: Any
    k_decayed: Any
    a_qk: Any
    decays: Any
    wy_v: Any


def scan(
    prepared: Prepared,
    plan: Plan,
    initial: Tensor | None,
    *,
    output: Tensor | None = None,
    final: Tensor | None = None,
    commit: bool = False,
    checkpoints: Tensor | None = None,
    checkpoint_every: int = 0,
    saved_states: Tensor | None = None,
    saved_updates: Tensor | None = None,
) -> None:
    """`commit` writes the state at the last chunk boundary back to `initial`, a cache's pool."""
    grid, arguments = _launch(prepared, plan, prepared.wy_v.shape[3], initial, final, 128)
    if grid[0]:
        _scan(
            grid,
            **arguments,
            state_in_stride=arguments["state_in"].stride(0),
            wy_v=prepared.wy_v,
            output=view(output),
            checkpoints=checkpoints,
            every=min(checkpoint_every // CHUNK_SIZE, 2**30),
            saved_states=saved_states,
            saved_updates=saved_updates,
            COMMIT=commit,
        )


def scan_backward(
    prepared: Prepared,
    plan: Plan,
    *,
    grad_output: Tensor,
    grad_final: Tensor | None,
    grad_initial: Tensor | None,
    grad_v_new: Tensor,
    grad_states: Tensor,
) -> None:
    """`grad_v_new` is like the output. `grad_states` is for the state after each chunk."""
    grid, arguments = _launch(prepared, plan, grad_output.shape[3], grad_final, grad_initial, 64)
    if grid[0]:
        _scan_backward(
            grid,
            **arguments,
            grad_output=view(grad_output),
            grad_v_new=view(grad_v_new),
            grad_states=grad_states,
        )


@cache
def _tiling(
    key_dim: int, value_dim: int, most_rows: int, device: torch.device
) -> tuple[int, int, int]:
    """State rows, warps and pipeline stages for a program. None of them changes a bit."""
    if key_dim > 128:
        return 32, 8, 1
    rows = block_for(value_dim, most_rows)
    gpu: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    fits_pipeline = gpu is None or gpu.shared_memory_per_block_optin >= _PIPELINE_BYTES
    return rows, max(4, rows // 16), 3 if fits_pipeline else 1


def _launch(
    prepared: Prepared,
    plan: Plan,
    value_dim: int,
    state_in: Tensor | None,
    state_out: Tensor | None,
    most_rows: int,
) -> tuple[tuple[int], dict[str, Any]]:
    heads, key_dim = prepared.decays.shape[1:]
    if state_in is not None and (
        state_in.dtype != torch.float32 or state_in.data_ptr() % VECTOR_BYTES
    ):
        state_in = state_in.to(torch.float32, copy=True)
    factors = prepared.q_scale
    rows, warps, stages = _tiling(key_dim, value_dim, most_rows, prepared.decays.device)
    return ((len(plan.sequences) - 1) * heads * triton.cdiv(value_dim, rows),), {
        "sequences": plan.sequences,
        "heads": heads,
        "q_decayed": prepared.q_decayed if factors is None else view(prepared.q_decayed),
        "q_scale": factors,
        "group": 1 if factors is None else heads // prepared.q_decayed.shape[2],
        "wy_k": prepared.wy_k,
        "k_decayed": prepared.k_decayed,
        "a_qk": prepared.a_qk,
        "decays": prepared.decays,
        # Flags in place of None, which would compile another kernel.
        "state_in": prepared.decays if state_in is None else state_in,
        "state_out": prepared.decays if state_out is None else state_out,
        "with_state_in": int(state_in is not None),
        "with_state_out": int(state_out is not None),
        "K": key_dim,
        "V": value_dim,
        "BK": block_for(key_dim),
        "BV": rows,
        "num_warps": warps,
        "STAGES": stages,
    }


@triton.jit
def _work_tile(heads: tl.tensor, V: tl.constexpr, BV: tl.constexpr) -> tl.tuple:
    """This program's sequence, head and value channels. Neighbouring programs share loads in L2."""
    TILES: tl.constexpr = (V + BV - 1) // BV
    pair = tl.program_id(0) // TILES
    return (
        (pair // heads).to(tl.int64),
        pair % heads,
        tl.program_id(0) % TILES * BV + tl.arange(0, BV),
    )


@Kernel
def _scan(
    sequences: tl.tensor,
    heads: tl.int32,
    q_decayed: View,  # or blocks, without query_factors
    q_scale: tl.tensor,
    group: tl.int32,
    wy_k: tl.tensor,
    k_decayed: tl.tensor,
    a_qk: tl.tensor,
    decays: tl.tensor,
    state_in: tl.tensor,
    state_out: tl.tensor,
    with_state_in: tl.int32,
    with_state_out: tl.int32,
    state_in_stride: tl.int64,
    wy_v: tl.tensor,
    output: View,
    checkpoints: tl.tensor,
    every: tl.int32,
    saved_states: tl.tensor,
    saved_updates: tl.tensor,
    COMMIT: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Grid: sequences x value heads x value tiles. A program goes through the chunks in order."""
    number, head, value = _work_tile(heads, V, BV)
    sequence = load_sequence(sequences, number)
    key = tl.arange(0, BK)
    has_state_in = (with_state_in != 0) & (sequence.slot >= 0)
    state = tl.zeros((BV, BK), tl.float32) + fill_value(sequence)
    if has_state_in:
        state = load_block(state_in + sequence.slot * state_in_stride, head, value, key, V, K)
    operands = _Operands(q_decayed, q_scale, wy_k, k_decayed, a_qk, decays, wy_v)
    program = _Program(sequence, heads, head, head // group, value, key)

    # Float32 states are stored between runs of chunks, when registers are free.
    run = every if checkpoints is not None else tl.maximum(sequence.chunks, 1)
    if COMMIT:
        whole = ((sequence.cached + sequence.length) // CHUNK).to(tl.int32)
        run = tl.maximum(whole, 1)
    for begin in tl.range(0, sequence.chunks, run, disable_licm=True):
        if checkpoints is not None:
            place = (sequence.first_checkpoint + begin // run) * heads + head
            store_block(checkpoints, place, value, key, state, V, K)
        end = begin + tl.minimum(run, sequence.chunks - begin)
        for step in tl.range(begin, end, num_stages=STAGES):
            state = _step(
                state, step, program, operands, output, saved_states, saved_updates, K, V, COMMIT
            )
        if COMMIT:  # noqa: SIM102 (decided when compiling)
            if end == whole:
                store_block(
                    state_in + sequence.slot * state_in_stride, head, value, key, state, V, K
                )

    if with_state_out != 0:
        store_block(state_out, number * heads + head, value, key, state, V, K)
    if output is not None and not COMMIT:
        state_in += number * state_in_stride
        _redo_after_overflow(state, state_in, has_state_in, program, operands, output, K, V)


@triton.jit
def _redo_after_overflow(
    state: tl.tensor,
    state_in: tl.tensor,
    has_state_in: tl.tensor,
    program: _Program,
    operands: _Operands,
    output: View,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Writes the output again if v_new overflowed, which spoils the earlier tokens of its chunk.

    The state stays non-finite from then on, so one test at the end spares the main loop any. A
    cached call can't start again, since it overwrites its first state, and tests every chunk.
    """
    if not is_finite(tl.sum(state)):
        tl.debug_barrier()
        state = tl.zeros_like(state)
        if has_state_in:
            state = load_block(state_in, program.head, program.value, program.key, V, K)
        for step in tl.range(0, program.sequence.chunks, num_stages=1, disable_licm=True):
            state = _step(state, step, program, operands, output, None, None, K, V, True)


@triton.jit
def _step(
    state: tl.tensor,
    step: tl.tensor,
    program: _Program,
    x: _Operands,
    output: View,
    saved_states: tl.tensor,
    saved_updates: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    DROP_OVERFLOW: tl.constexpr,
) -> tl.tensor:
    """Writes one chunk's output, and returns the next state."""
    dtype: tl.constexpr = x.k_decayed.dtype.element_ty
    row, key, value = tl.arange(0, CHUNK), program.key, program.value
    block = (program.sequence.first_chunk + step) * program.heads + program.head
    rounded = state.to(dtype)
    v_new = tl.trans(load_block(x.wy_v, block, row, value, CHUNK, V)).to(tl.float32)
    wy_k_tile = load_block(x.wy_k, block, row, key, CHUNK, K)
    v_new = tl.dot(rounded, tl.trans(wy_k_tile), v_new).to(dtype)
    state *= tl.load(x.decays + block * K + key, mask=key < K, other=0.0)[None, :]
    state = tl.dot(v_new, load_block(x.k_decayed, block, row, key, CHUNK, K), state)
    if saved_states is not None:
        store_block(saved_states, block, value, key, rounded, V, K)
        store_block(saved_updates, block, row, value, tl.trans(v_new), CHUNK, V)
    if output is not None:
        chunk = chunk_of(program.sequence, step)
        if x.q_scale is None:
            out = tl.dot(rounded, tl.trans(load_block(x.q_decayed, block, row, key, CHUNK, K)))
        else:
            query = load_rows(x.q_decayed, None, chunk, program.key_head, key, K)
            factor = tl.load(x.q_scale + block * CHUNK + row)[None, :]
            out = tl.dot(rounded, tl.trans(query)) * factor
        if DROP_OVERFLOW:
            v_new, out = drop_overflow(v_new, out)
        out = tl.dot(v_new, tl.trans(load_block(x.a_qk, block, row, row, CHUNK, CHUNK)), out)
        store_rows(output, chunk, program.head, value, tl.trans(out.to(dtype)), V)
    return state


@Kernel
def _scan_backward(
    sequences: tl.tensor,
    heads: tl.int32,
    q_decayed: View,  # or blocks, without query_factors
    q_scale: tl.tensor,
    group: tl.int32,
    wy_k: tl.tensor,
    k_decayed: tl.tensor,
    a_qk: tl.tensor,
    decays: tl.tensor,
    state_in: tl.tensor,
    state_out: tl.tensor,
    with_state_in: tl.int32,
    with_state_out: tl.int32,
    grad_output: View,
    grad_v_new: View,
    grad_states: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Grid: as for `_scan`. A program goes through the chunks from the last to the first."""
    number, head, value = _work_tile(heads, V, BV)
    sequence = load_sequence(sequences, number)
    dtype: tl.constexpr = k_decayed.dtype.element_ty
    row, key = tl.arange(0, CHUNK), tl.arange(0, BK)
    grad_state = tl.zeros((BV, BK), tl.float32) + fill_value(sequence)
    if (with_state_in != 0) & (sequence.slot >= 0):
        grad_state = load_block(state_in, number * heads + head, value, key, V, K)

    for done in tl.range(sequence.chunks, num_stages=STAGES):
        step = sequence.chunks - 1 - done
        block, chunk = (sequence.first_chunk + step) * heads + head, chunk_of(sequence, step)
        rounded = grad_state.to(dtype)
        store_block(grad_states, block, value, key, rounded, V, K)
        upstream = load_rows(grad_output, None, chunk, head, value, V)
        grad_out = tl.trans(upstream)
        grad_state *= tl.load(decays + block * K + key, mask=key < K, other=0.0)[None, :]
        if q_scale is None:
            grad_state = tl.dot(
                grad_out, load_block(q_decayed, block, row, key, CHUNK, K), grad_state
            )
        else:
            # As a high and a low part: one rounding here would be most of the error in the initial
            # state's gradient.
            exact = upstream.to(tl.float32) * tl.load(q_scale + block * CHUNK + row)[:, None]
            high, query = exact.to(dtype), load_rows(q_decayed, None, chunk, head // group, key, K)
            low = (exact - high.to(tl.float32)).to(dtype)
            grad_state = tl.dot(tl.trans(low), query, tl.dot(tl.trans(high), query, grad_state))
        grad_v_new_tile = tl.dot(grad_out, load_block(a_qk, block, row, row, CHUNK, CHUNK))
        k_tile = tl.trans(load_block(k_decayed, block, row, key, CHUNK, K))
        grad_v_new_tile = tl.dot(rounded, k_tile, grad_v_new_tile).to(dtype)
        store_rows(grad_v_new, chunk, head, value, tl.trans(grad_v_new_tile), V)
        grad_state = tl.dot(
            grad_v_new_tile, load_block(wy_k, block, row, key, CHUNK, K), grad_state
        )

    if with_state_out != 0:
        store_block(state_out, number * heads + head, value, key, grad_state, V, K)
