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
from samebits.linattn.triton.plan import Plan, chunk_of, filler, load_sequence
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

    queries: Any
    query_factors: Any
    erasers: Any
    keys: Any
    scores: Any
    decays: Any
    updates: Any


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
    grid, arguments = _launch(prepared, plan, prepared.updates.shape[3], initial, final, 128)
    if grid[0]:
        _scan(
            grid,
            **arguments,
            first_stride=arguments["first"].stride(0),
            updates=prepared.updates,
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
    of_output: Tensor,
    of_final: Tensor | None,
    of_initial: Tensor | None,
    of_updates: Tensor,
    of_states: Tensor,
) -> None:
    """`of_updates` is like the output, and `of_states` is that of the state after each chunk."""
    grid, arguments = _launch(prepared, plan, of_output.shape[3], of_final, of_initial, 64)
    if grid[0]:
        _scan_backward(
            grid,
            **arguments,
            of_output=view(of_output),
            of_updates=view(of_updates),
            of_states=of_states,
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
    roomy = gpu is None or gpu.shared_memory_per_block_optin >= _PIPELINE_BYTES
    return rows, max(4, rows // 16), 3 if roomy else 1


def _launch(
    prepared: Prepared,
    plan: Plan,
    value_dim: int,
    first: Tensor | None,
    last: Tensor | None,
    most_rows: int,
) -> tuple[tuple[int], dict[str, Any]]:
    heads, key_dim = prepared.decays.shape[1:]
    if first is not None and (first.dtype != torch.float32 or first.data_ptr() % VECTOR_BYTES):
        first = first.to(torch.float32, copy=True)
    factors = prepared.query_factors
    rows, warps, stages = _tiling(key_dim, value_dim, most_rows, prepared.decays.device)
    return ((len(plan.sequences) - 1) * heads * triton.cdiv(value_dim, rows),), {
        "sequences": plan.sequences,
        "heads": heads,
        "queries": prepared.queries if factors is None else view(prepared.queries),
        "query_factors": factors,
        "group": 1 if factors is None else heads // prepared.queries.shape[2],
        "erasers": prepared.erasers,
        "keys": prepared.keys,
        "scores": prepared.scores,
        "decays": prepared.decays,
        # Flags in place of None, which would compile another kernel.
        "first": prepared.decays if first is None else first,
        "last": prepared.decays if last is None else last,
        "with_first": int(first is not None),
        "with_last": int(last is not None),
        "K": key_dim,
        "V": value_dim,
        "BK": block_for(key_dim),
        "BV": rows,
        "num_warps": warps,
        "STAGES": stages,
    }


@triton.jit
def _place(heads: tl.tensor, V: tl.constexpr, BV: tl.constexpr) -> tl.tuple:
    """This program's sequence, head and value channels. Neighbours share operands in L2."""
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
    queries: View,  # or blocks, without query_factors
    query_factors: tl.tensor,
    group: tl.int32,
    erasers: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    with_first: tl.int32,
    with_last: tl.int32,
    first_stride: tl.int64,
    updates: tl.tensor,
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
    number, head, value = _place(heads, V, BV)
    sequence = load_sequence(sequences, number)
    key = tl.arange(0, BK)
    has_first = (with_first != 0) & (sequence.slot >= 0)
    state = tl.zeros((BV, BK), tl.float32) + filler(sequence)
    if has_first:
        state = load_block(first + sequence.slot * first_stride, head, value, key, V, K)
    operands = _Operands(queries, query_factors, erasers, keys, scores, decays, updates)
    program = _Program(sequence, heads, head, head // group, value, key)

    # Float32 states are stored between runs of chunks, when registers are free.
    run = every if checkpoints is not None else tl.maximum(sequence.chunks, 1)
    if COMMIT:
        whole = ((sequence.held + sequence.length) // CHUNK).to(tl.int32)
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
        if COMMIT:
            if end == whole:
                store_block(first + sequence.slot * first_stride, head, value, key, state, V, K)

    if with_last != 0:
        store_block(last, number * heads + head, value, key, state, V, K)
    if output is not None and not COMMIT:
        _redo_after_overflow(
            state,
            0,
            sequence.chunks,
            first + number * first_stride,
            has_first,
            program,
            operands,
            output,
            K,
            V,
        )


@triton.jit
def _redo_after_overflow(
    state: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    first: tl.tensor,
    has_first: tl.tensor,
    program: _Program,
    operands: _Operands,
    output: View,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Writes these chunks' output again if an update overflowed, which spoils its whole chunk's.

    The state stays non-finite from then on, so one test here spares the main loop any.
    """
    if not is_finite(tl.sum(state)):
        tl.debug_barrier()
        state = tl.zeros_like(state)
        if has_first:
            state = load_block(first, program.head, program.value, program.key, V, K)
        for step in tl.range(begin, end, num_stages=1, disable_licm=True):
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
    dtype: tl.constexpr = x.keys.dtype.element_ty
    row, key, value = tl.arange(0, CHUNK), program.key, program.value
    block = (program.sequence.first_chunk + step) * program.heads + program.head
    rounded = state.to(dtype)
    update = tl.trans(load_block(x.updates, block, row, value, CHUNK, V)).to(tl.float32)
    eraser = load_block(x.erasers, block, row, key, CHUNK, K)
    update = tl.dot(rounded, tl.trans(eraser), update).to(dtype)
    state *= tl.load(x.decays + block * K + key, mask=key < K, other=0.0)[None, :]
    state = tl.dot(update, load_block(x.keys, block, row, key, CHUNK, K), state)
    if saved_states is not None:
        store_block(saved_states, block, value, key, rounded, V, K)
        store_block(saved_updates, block, row, value, tl.trans(update), CHUNK, V)
    if output is not None:
        chunk = chunk_of(program.sequence, step)
        if x.query_factors is None:
            read = tl.dot(rounded, tl.trans(load_block(x.queries, block, row, key, CHUNK, K)))
        else:
            query = load_rows(x.queries, None, chunk, program.key_head, key, K)
            factor = tl.load(x.query_factors + block * CHUNK + row)[None, :]
            read = tl.dot(rounded, tl.trans(query)) * factor
        if DROP_OVERFLOW:
            update, read = drop_overflow(update, read)
        read = tl.dot(update, tl.trans(load_block(x.scores, block, row, row, CHUNK, CHUNK)), read)
        store_rows(output, chunk, program.head, value, tl.trans(read.to(dtype)), V)
    return state


@Kernel
def _scan_backward(
    sequences: tl.tensor,
    heads: tl.int32,
    queries: View,  # or blocks, without query_factors
    query_factors: tl.tensor,
    group: tl.int32,
    erasers: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    with_first: tl.int32,
    with_last: tl.int32,
    of_output: View,
    of_updates: View,
    of_states: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The same grid. A program goes through the chunks from the last."""
    number, head, value = _place(heads, V, BV)
    sequence = load_sequence(sequences, number)
    dtype: tl.constexpr = keys.dtype.element_ty
    row, key = tl.arange(0, CHUNK), tl.arange(0, BK)
    of_state = tl.zeros((BV, BK), tl.float32) + filler(sequence)
    if (with_first != 0) & (sequence.slot >= 0):
        of_state = load_block(first, number * heads + head, value, key, V, K)

    for done in tl.range(sequence.chunks, num_stages=STAGES):
        step = sequence.chunks - 1 - done
        block, chunk = (sequence.first_chunk + step) * heads + head, chunk_of(sequence, step)
        rounded = of_state.to(dtype)
        store_block(of_states, block, value, key, rounded, V, K)
        upstream = load_rows(of_output, None, chunk, head, value, V)
        of_read = tl.trans(upstream)
        of_state *= tl.load(decays + block * K + key, mask=key < K, other=0.0)[None, :]
        if query_factors is None:
            of_state = tl.dot(of_read, load_block(queries, block, row, key, CHUNK, K), of_state)
        else:
            # In two parts: one rounding here would be most of the initial state's error.
            exact = upstream.to(tl.float32) * tl.load(query_factors + block * CHUNK + row)[:, None]
            high, query = exact.to(dtype), load_rows(queries, None, chunk, head // group, key, K)
            low = (exact - high.to(tl.float32)).to(dtype)
            of_state = tl.dot(tl.trans(low), query, tl.dot(tl.trans(high), query, of_state))
        of_update = tl.dot(of_read, load_block(scores, block, row, row, CHUNK, CHUNK))
        written = tl.trans(load_block(keys, block, row, key, CHUNK, K))
        of_update = tl.dot(rounded, written, of_update).to(dtype)
        store_rows(of_updates, chunk, head, value, tl.trans(of_update), V)
        of_state = tl.dot(of_update, load_block(erasers, block, row, key, CHUNK, K), of_state)

    if with_last != 0:
        store_block(last, number * heads + head, value, key, of_state, V, K)
