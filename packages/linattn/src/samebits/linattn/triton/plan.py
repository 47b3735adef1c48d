"""Cuts a call's sequences into chunks, on the device.

Only this module reads `cu_seqlens` and `slots`, so only it has to validate them.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.numerics.triton import nan
from samebits.core.triton import Kernel
from samebits.linattn import contract
from samebits.linattn.calls import Append, Call, most_chunks, sequence_count, slot_count
from samebits.linattn.triton.tiles import CHUNK, Chunk

_PADDING, _MALFORMED = tl.constexpr(contract.PADDING_SLOT), tl.constexpr(-2)
_RECORD = tl.constexpr(8)  # int64 values in a row of either table
_BLOCK = tl.constexpr(256)
_FILL_PROGRAMS = tl.constexpr(32)


class Sequence(NamedTuple):
    batch: Any
    start: Any
    length: Any
    cached: Any  # rows of its open chunk in the cache
    slot: Any  # its own number without a cache; negative if there is nothing to compute
    first_chunk: Any
    chunks: Any
    first_checkpoint: Any


class Plan(NamedTuple):
    sequences: Tensor  # one more than the call has, for the padding after the last
    chunks: Tensor  # as many as the shapes allow; those left over have no rows
    padded: bool  # whether some tokens may belong to no chunk


def make_plan(call: Call, checkpoint_every: int = 0) -> Plan:
    count, (batch, tokens) = sequence_count(call), call.q.shape[:2]
    slots = lengths = None
    capacity, slots_in_cache, replay = most_chunks(call), count, False
    if isinstance(call, Append):
        slots, lengths, slots_in_cache = call.slots, call.lengths, slot_count(call)
        # A chunk has a new token, unless it is replayed for a final state.
        replay = call.with_final_state
        spanned = (batch * tokens + count * 2 * (contract.CHUNK - 1)) // contract.CHUNK
        capacity = min(spanned, batch * tokens + count * replay)
    plan = Plan(
        call.q.new_empty((count + 1, _RECORD.value), dtype=torch.int64),
        call.q.new_empty((capacity, _RECORD.value), dtype=torch.int64),
        padded=call.cu_seqlens is not None or slots is not None,
    )
    _plan(
        (1,),
        offsets=call.cu_seqlens,
        slots=slots,
        lengths=lengths,
        length_stride=0 if lengths is None else lengths.stride(0),
        sequences=plan.sequences,
        chunks=plan.chunks,
        count=count,
        tokens=tokens,
        slot_count=slots_in_cache,
        capacity=capacity,
        searches=count.bit_length(),
        replay=int(replay),
        every=checkpoint_every or contract.CHUNK,
    )
    return plan


def checkpoint_offsets(plan: Plan) -> Tensor:
    return plan.sequences[:, Sequence._fields.index("first_checkpoint")]


def fill_padding(plan: Plan, tensor: Tensor) -> None:
    """Writes the tokens of a dense `[B, T, ...]` that no chunk covers."""
    if plan.padded and tensor.numel():
        _fill_padding(
            (len(plan.sequences), _FILL_PROGRAMS.value),
            sequences=plan.sequences,
            tensor=tensor,
            tokens=tensor.shape[1],
            width=tensor.shape[2:].numel(),
        )


@triton.jit
def load_sequence(sequences: tl.tensor, number: tl.tensor) -> Sequence:
    record = sequences + number.to(tl.int64) * _RECORD
    return Sequence(
        tl.load(record),
        tl.load(record + 1),
        tl.load(record + 2),
        tl.load(record + 3),
        tl.load(record + 4),
        tl.load(record + 5),
        tl.load(record + 6).to(tl.int32),
        tl.load(record + 7),
    )


@triton.jit
def load_chunk(chunks: tl.tensor, number: tl.tensor) -> Chunk:
    record = chunks + number.to(tl.int64) * _RECORD
    cached, count = tl.load(record + 2).to(tl.int32), tl.load(record + 3).to(tl.int32)
    return Chunk(tl.load(record), tl.load(record + 1), cached, count, tl.load(record + 4))


@triton.jit
def chunk_of(sequence: Sequence, step: tl.tensor) -> Chunk:
    """Chunks are counted from the sequence's first token, which may be in the cache."""
    before = tl.cast(step, tl.int64) * CHUNK - sequence.cached
    cached = tl.maximum(0 - before, 0).to(tl.int32)
    count = tl.minimum(sequence.length - before, CHUNK).to(tl.int32)
    return Chunk(sequence.batch, sequence.start + before, cached, count, sequence.slot)


@triton.jit
def fill_value(sequence: Sequence) -> tl.tensor:
    return tl.where(sequence.slot == _MALFORMED, nan(), 0.0)


@Kernel
def _plan(
    offsets: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    length_stride: tl.int64,
    sequences: tl.tensor,
    chunks: tl.tensor,
    count: tl.int64,
    tokens: tl.int64,
    slot_count: tl.int64,
    capacity: tl.int64,
    searches: tl.int32,
    replay: tl.int32,
    every: tl.int64,
) -> None:
    """Grid: one program. It fills the table of sequences, then searches that for each chunk."""
    lane = tl.arange(0, _BLOCK).to(tl.int64)
    faults = tl.zeros((), tl.int32)
    if offsets is not None:
        for first in range(0, count + 1, _BLOCK):
            start, stop = _span(offsets, first + lane, count, tokens)
            faults |= tl.max(((start > stop) | ((first + lane == 0) & (start != 0))).to(tl.int32))

    chunks_before, checkpoints_before = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    for first in range(0, count + 1, _BLOCK):
        number, zero = first + lane, tl.zeros_like(lane)
        real = number < count
        slot, cached = tl.where(real, number, _PADDING), zero
        if slots is not None:
            slot = tl.load(slots + number, mask=real, other=_PADDING).to(tl.int64)
        slot = tl.where((slot < _PADDING) | (slot >= slot_count) | (faults != 0), _MALFORMED, slot)
        if offsets is None:
            batch, start, length = number, zero, tl.where(real, tokens, zero)
        else:
            start, stop = _span(offsets, number, count, tokens)
            batch, length = zero, tl.where(faults != 0, tl.where(real, zero, tokens), stop - start)
            start = tl.where(faults != 0, zero, start)
        if lengths is not None:
            cached = tl.load(lengths + slot * length_stride, mask=slot >= 0, other=0) & (CHUNK - 1)
        computed = (slot >= 0) & ((length > 0) | (replay != 0))
        own_chunks = tl.where(computed, (cached + length + (CHUNK - 1)) // CHUNK, zero)
        own_checkpoints = tl.where(computed, (length + every - 1) // every, zero)
        first_chunk = chunks_before + tl.cumsum(own_chunks, 0) - own_chunks
        first_checkpoint = checkpoints_before + tl.cumsum(own_checkpoints, 0) - own_checkpoints
        record = batch, start, length, cached, slot, first_chunk, own_chunks, first_checkpoint
        _store_records(sequences, number, record, number <= count)
        chunks_before += tl.sum(own_chunks)
        checkpoints_before += tl.sum(own_checkpoints)
    tl.debug_barrier()

    for first in range(0, capacity, _BLOCK):
        number, owner = first + lane, tl.zeros_like(lane)
        for search in range(searches):
            later = tl.minimum(owner + (1 << (searches - 1 - search)), count)
            owner = tl.where(load_sequence(sequences, later).first_chunk <= number, later, owner)
        sequence = load_sequence(sequences, owner)
        chunk = chunk_of(sequence, number - sequence.first_chunk)
        rows = tl.where(number < chunks_before, chunk.count, 0)
        fields = chunk.batch, chunk.token, chunk.cached, rows, chunk.slot
        _store_records(chunks, number, fields, number < capacity)


@triton.jit
def _span(offsets: tl.tensor, number: tl.tensor, count: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """Sequence `count` runs from the last offset to the end, and later ones are empty."""
    start = tl.load(offsets + number, mask=number <= count).to(tl.int64)
    stop = tl.load(offsets + number + 1, mask=number < count).to(tl.int64)
    return tl.where(number <= count, start, tokens), tl.where(number < count, stop, tokens)


@triton.jit
def _store_records(table: tl.tensor, number: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for at in tl.static_range(len(fields)):
        tl.store(table + number * _RECORD + at, fields[at], mask=mask)


@Kernel
def _fill_padding(
    sequences: tl.tensor, tensor: tl.tensor, tokens: tl.int64, width: tl.int64
) -> None:
    """Grid: sequences x _FILL_PROGRAMS. A sequence's programs take its tokens in turn."""
    sequence = load_sequence(sequences, tl.program_id(0))
    if sequence.slot < 0:
        STEP: tl.constexpr = 1024
        tensor += (sequence.batch * tokens + sequence.start) * width
        size = sequence.length * width
        for first in range(tl.program_id(1).to(tl.int64) * STEP, size, _FILL_PROGRAMS * STEP):
            at = first + tl.arange(0, STEP)
            tl.store(tensor + at, fill_value(sequence), mask=at < size)
