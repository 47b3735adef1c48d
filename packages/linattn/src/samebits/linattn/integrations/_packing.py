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
    if torch.compiler.is_compiling() and _graph_must_stay_whole():
        torch._assert_async(
            ~_starts(name, marks[name], _real(shape, mask, marks[name].device)).any(),
            f"{name} marks packed samples, which a whole graph can't read: pass cu_seq_lens_q "
            "and no attention_mask, or compile without fullgraph",
        )
        return Packing(shape[1])
    return Packing(shape[1], _read_offsets(shape, mask, name, marks[name]))


def sample_of_each_token(offsets: Tensor, tokens: int) -> Tensor:
    return torch.searchsorted(
        offsets[1:-1], torch.arange(tokens, device=offsets.device), right=True
    )


@torch.compiler.disable(reason="samebits reads where samples start; pass cu_seq_lens_q to avoid it")
def _read_offsets(
    shape: tuple[int, int], mask: Tensor | None, name: str, mark: Tensor
) -> Tensor | None:
    real = _real(shape, mask, mark.device)
    starts = _starts(name, mark, real)
    if not starts.any():
        return None

    edges = pad(real[:, 1:] != real[:, :-1], (1, 0), value=True)
    if mask is not None and (edges & _after_the_first(real) & ~starts).any():
        raise ValueError(
            f"attention_mask has padding inside a sample that {name} packs with others: "
            "remove that padding before packing"
        )
    return pad((starts | edges).flatten(), (0, 1), value=True).nonzero()[:, 0].int()


@torch.compiler.assume_constant_result
def _graph_must_stay_whole() -> bool:
    """Under `fullgraph=True` or torch.export. PyTorch has no public way to ask for the first."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return torch.compiler.is_exporting() or InstructionTranslator.current_tx().one_graph


def _real(shape: tuple[int, int], mask: Tensor | None, device: torch.device) -> Tensor:
    """`[B, T]`, false for padding."""
    return (
        torch.ones(shape, dtype=torch.bool, device=device) if mask is None else mask.to(device) != 0
    )


def _after_the_first(real: Tensor) -> Tensor:
    return real & (real.cumsum(1) > 1)


def _starts(name: str, mark: Tensor, real: Tensor) -> Tensor:
    """`[B, T]`, true where a sample starts that isn't its row's first."""
    check_tensor(name, mark, INDICES if name in _MARKS[:2] else (mark.dtype,))
    shape = real.shape[0], real.shape[1]
    if name == "position_ids":
        return _restarts(_per_token(name, mark, shape), real) & _after_the_first(real)
    samples = _per_token(name, mark if name == "seq_idx" else _seq_idx(name, mark, shape), shape)[0]
    return (samples != _previous(samples, real)) & _after_the_first(real)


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
    if not torch.compiler.is_compiling():
        _check_offsets(name, offsets.tolist(), *shape)
    return sample_of_each_token(pad(offsets, (0, 1)), shape[0] * shape[1]).view(shape)


def _check_offsets(name: str, listed: list[int], rows: int, length: int) -> None:
    if fault := offsets_fault(listed, rows * length):
        raise ValueError(f"{name} must {fault}")
    if not set(range(0, rows * length, length)) <= set(listed) - {listed[-1]}:
        raise ValueError(
            f"{name} must index the flattened batch, with a sample starting at each of its {rows} "
            f"rows of {length} tokens; got {listed}"
        )
