"""Keeps a bad offset of a packed call from making other sequences overlap."""

from typing import TypeVar

import torch
from torch import Tensor

from samebits.attention.calls import Attention, AttentionGrad, count_sequences

Call = TypeVar("Call", Attention, AttentionGrad)


def with_ascending_offsets(call: Call) -> Call:
    """An inner offset that falls, or lies past the rows, becomes the one before it."""
    if not call.packed or count_sequences(call) < 2:
        return call
    starts, ends = _ascending(call.query_starts, call.query_ends, call.q.shape[1])
    call = call._replace(query_starts=starts, query_ends=ends)
    if isinstance(call, Attention):  # it only reads the keys, so they may overlap
        return call
    starts, ends = _ascending(call.key_starts, call.key_ends, call.k.shape[1])
    return call._replace(key_starts=starts, key_ends=ends)


def _ascending(starts: Tensor | None, ends: Tensor | None, rows: int) -> tuple[Tensor, Tensor]:
    assert starts is not None
    assert ends is not None
    offsets = torch.cat([starts.masked_fill(starts > rows, 0), ends[-1:]]).cummax(0).values
    return offsets[:-1], offsets[1:]
