"""Finds the samples that are packed in a batch's rows, from whatever marks a collator sent."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits.core.arguments import check_tensor
from samebits.linattn.checks import INDICES, offsets_fault

# In order of precedence. The first two are offsets into the flattened rows.
_MARKS = ("cu_seq_lens_q", "cu_seqlens", "seq_idx", "position_ids")


class Packing(NamedTuple):
    """Where a batch's samples start."""

    length: int  # of a row
    # Into the flattened rows, with each run of padding as a sample. None if a row is one sample.
    offsets: Tensor | None = None


def find_packing(shape: tuple[int, int], mask: Tensor | None, marks: Mapping[str, Any]) -> Packing:
    """`mask` is `[B, T]`, and 0 for padding. This waits for the GPU if there is a mark to read."""
    name = next((name for name in _MARKS if marks.get(name) is not None), None)
    if name is None or shape[1] <= 1:
        return Packing(shape[1])
    if name in _MARKS[:2] and mask is None and torch.compiler.is_compiling():
        # Unread offsets keep the graph whole. The rule turns malformed ones into NaN.
        return Packing(shape[1], pad(marks[name], (0, 1), value=shape[0] * shape[1]))
    return Packing(shape[1], _read_offsets(shape, mask, name, marks[name]))


def sample_of_each_token(offsets: Tensor, tokens: int) -> Tensor:
    return torch.searchsorted(
        offsets[1:-1], torch.arange(tokens, device=offsets.device), right=True
    )


@torch.compiler.disable(reason="samebits reads where samples start; pass cu_seq_lens_q to avoid it")
def _read_offsets(
    shape: tuple[int, int], mask: Tensor | None, name: str, mark: Tensor
) -> Tensor | None:
    check_tensor(name, mark, INDICES if name in _MARKS[:2] else (mark.dtype,))
    real = torch.ones(shape, dtype=torch.bool, device=mark.device)
    if mask is not None:
        real = mask.to(mark.device) != 0
    if name == "position_ids":
        starts = _restarts(_per_token(name, mark, shape), real)
    else:
        samples = _per_token(
            name, mark if name == "seq_idx" else _seq_idx(name, mark, shape), shape
        )
        starts = samples[0] != _previous(samples[0], real)
    later = real & (real.cumsum(1) > 1)  # real tokens, but for each row's first
    starts = starts & later
    if not starts.any():
        return None

    edges = pad(real[:, 1:] != real[:, :-1], (1, 0), value=True)
    if mask is not None and (edges & later & ~starts).any():
        raise ValueError(
            f"attention_mask has padding inside a sample that {name} packs with others: "
            "remove that padding before packing"
        )
    return pad((starts | edges).flatten(), (0, 1), value=True).nonzero()[:, 0].int()


def _restarts(positions: Tensor, real: Tensor) -> Tensor:
    if len(positions) == 3:
        # M-RoPE's time, height and width repeat and fall within an image, but never to all zeros.
        highest = positions.amax(0)
        return (highest == 0) & (_previous(highest, real) >= 0)
    text = positions[0]  # of four rows, the others are M-RoPE's
    previous = _previous(text, real)
    lowest = text.where(real, text.amax()).amin(1, keepdim=True)
    return (text < previous) | ((text == previous) & (text == lowest))  # a sample of one token


def _previous(values: Tensor, real: Tensor) -> Tensor:
    """The value at the last real token before each one, where there is such a token."""
    last_real = (torch.arange(real.shape[1], device=real.device) * real).cummax(1).values
    return values.gather(1, pad(last_real[:, :-1], (1, 0)))


def _per_token(name: str, mark: Tensor, shape: tuple[int, int]) -> Tensor:
    """As `[rows of M-RoPE or 1, B, T]`."""
    layered = mark.reshape((1,) * (3 - mark.ndim) + mark.shape)
    if layered.ndim != 3 or layered.shape[1:] not in (shape, (1, shape[1])):
        raise ValueError(f"{name} must end in [B, T], {list(shape)}, got {list(mark.shape)}")
    return layered.expand(-1, *shape)


def _seq_idx(name: str, offsets: Tensor, shape: tuple[int, int]) -> Tensor:
    """Tokens past the last offset are one more sample."""
    if offsets.ndim != 1 or len(offsets) < 2:
        raise ValueError(f"{name} must be [N + 1], with N at least 1, got {list(offsets.shape)}")
    (rows, length), listed = shape, offsets.tolist()
    if fault := offsets_fault(listed, rows * length):
        raise ValueError(f"{name} must {fault}")
    if not set(range(0, rows * length, length)) <= set(listed) - {listed[-1]}:
        raise ValueError(
            f"{name} must index the flattened batch, with a sample starting at each of its {rows} "
            f"rows of {length} tokens; got {listed}"
        )
    return sample_of_each_token(pad(offsets, (0, 1)), rows * length).view(shape)
