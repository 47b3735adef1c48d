"""Checks offsets, such as `cu_seqlens`, which cut a tensor's tokens into sequences or groups."""

from typing import Any

import torch

from samebits.core.arguments import INDICES, check_plain_tensor


def check_offsets(name: str, offsets: Any, device: torch.device) -> None:
    """Reads no values, so it never waits for a GPU."""
    check_plain_tensor(name, offsets, INDICES, device)
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"{name} must be [N + 1]: where each sequence starts, and then where the last one "
            f"ends; got {list(offsets.shape)}"
        )


def check_offset_values(
    name: str, offsets: list[int], tokens: int, *, from_zero: bool = False
) -> None:
    if fault := broken_rule(offsets, tokens, from_zero=from_zero):
        raise ValueError(f"{name} must {fault}")


def broken_rule(offsets: list[int], tokens: int, *, from_zero: bool = False) -> str | None:
    """What the offsets "must" do and don't, or None if they are valid."""
    if offsets[0] < 0 or (from_zero and offsets[0]):
        return f"start at 0{'' if from_zero else ' or later'}, got {offsets[0]}"
    for at in range(1, len(offsets)):
        if offsets[at] < offsets[at - 1]:
            return f"never decrease, got {offsets[at - 1]} and then {offsets[at]} at index {at}"
    if offsets[-1] > tokens:
        return f"end at or before the token count, {tokens}, got {offsets[-1]}"
    return None
