"""Where the sequences lie, and each token's reach, which a small kernel writes for the others."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.layout import contiguous
from samebits.core.triton import Kernel, row_and_tile
from samebits.linattn.conv import contract
from samebits.linattn.conv.calls import Call, Convolve, sequence_count, sizes_of

HISTORY = tl.constexpr(contract.HISTORY)
PADDING, BROKEN = tl.constexpr(contract.PADDING), tl.constexpr(contract.BROKEN)
STEP = tl.constexpr(4)  # tokens whose reaches share a word, and that are unrolled together
ALL_FULL = tl.constexpr(contract.HISTORY * 0x01010101)
_WORDS = tl.constexpr(32)


def sequence_arguments(call: Call) -> dict[str, Any]:
    state, slots = (call.state, call.slots) if isinstance(call, Convolve) else (None, None)
    return {
        "cu_seqlens": contiguous(call.cu_seqlens),
        "slots": contiguous(slots),
        "slot_count": 0 if state is None else len(state),
        "length": sizes_of(call)[1],
    }


def find_reaches(call: Call, most: int) -> Tensor:
    """`[B, words]`: a byte for each token, capped at `most`. Each row ends in a word of padding."""
    batch, length, _ = sizes_of(call)
    words = triton.cdiv(length, STEP.value) + 1
    reaches, tiles = call.x.new_empty((batch, words), dtype=torch.int32), -(-words // _WORDS.value)
    _find_reaches(
        (batch * tiles,),
        **sequence_arguments(call),
        reaches=reaches,
        sequences=sequence_count(call),
        search_steps=sequence_count(call).bit_length(),
        most=most,
        words=words,
        tiles=tiles,
    )
    return reaches


@Kernel
def _find_reaches(
    cu_seqlens: tl.tensor,
    slots: tl.tensor,
    reaches: tl.tensor,
    slot_count: tl.int64,
    length: tl.int32,
    sequences: tl.int64,
    search_steps: tl.int32,
    most: tl.int32,
    words: tl.int32,
    tiles: tl.int32,
) -> None:
    """Grid: rows x tiles of words."""
    row, tile = row_and_tile(tiles)
    word, byte = tile * _WORDS + tl.arange(0, _WORDS), tl.arange(0, STEP)[None, :]
    token = word[:, None] * STEP + byte
    index = tl.zeros(token.shape, tl.int64) + row
    if cu_seqlens is not None:  # the last offset that is at most the token, or the first
        above = index + sequences + 1
        for _ in range(search_steps):
            middle = (index + above) >> 1
            reached = (tl.load(cu_seqlens + middle) <= token) | (middle == index)
            index, above = tl.where(reached, middle, index), tl.where(reached, above, middle)
    present = (token < length) & (index < sequences)
    start, _end, _slot, fault = sequence_at(cu_seqlens, slots, slot_count, length, index, present)
    reach = tl.where(fault != 0, fault, tl.minimum(token - start, most))
    reach = tl.where(present, tl.where(token < start, BROKEN, reach), PADDING).to(tl.int32)
    tl.store(reaches + row * words + word, tl.sum((reach & 255) << 8 * byte, 1), word < words)


@triton.jit
def sequence_at(
    cu_seqlens: tl.tensor,
    slots: tl.tensor,
    slot_count: tl.tensor,
    length: tl.tensor,
    index: tl.tensor,
    present: tl.tensor,
) -> tl.tuple:
    """A sequence's start and end in its row, its slot, and PADDING, BROKEN or 0."""
    start, slot = tl.zeros_like(index), index
    end = start + length
    if cu_seqlens is not None:
        start = tl.load(cu_seqlens + index, present, other=0).to(tl.int64)
        end = tl.load(cu_seqlens + index + 1, present, other=0).to(tl.int64)
    broken = (start < 0) | (end < start) | (end > length)
    if slots is not None:
        slot = tl.load(slots + index, present, other=0).to(tl.int64)
        broken |= (slot < -1) | (slot >= slot_count)
    return start, end, slot, tl.where(broken, BROKEN, tl.where(slot == -1, PADDING, 0))


@triton.jit
def reach_in(word: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    return word << 24 - 8 * BYTE >> 24
