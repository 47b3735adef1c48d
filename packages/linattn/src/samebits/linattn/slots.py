"""The slots that a cache's methods are given, and writes that skip some without a wait."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.core.arguments import (
    INDICES,
    check_integer,
    check_plain_tensor,
)
from samebits.core.library import tracing
from samebits.linattn.checks import check_slot_values
from samebits.linattn.reruns import check_first_run

Slots = Tensor | Sequence[int] | int


def slot_tensor(name: str, slots: Any, lengths: Tensor, distinct: bool) -> Tensor:
    """`lengths` is the cache's pool, which tells its device and its number of slots."""
    if isinstance(slots, Tensor):
        check_plain_tensor(name, slots, INDICES, lengths.device)
        if slots.ndim != 1:
            raise ValueError(f"{name} must have one dimension, got {list(slots.shape)}")
        return slots.contiguous()
    listed = slots if isinstance(slots, Sequence) else [slots]
    values = [check_integer(name, slot, -(2**63), 2**63 - 1) for slot in listed]
    check_slot_values(name, values, lengths.shape[0], distinct=distinct)
    on_host = torch.tensor(values, dtype=torch.int64, device="cpu")
    return on_host.to(lengths.device, non_blocking=True)


def slots_to_change(name: str, slots: Slots, lengths: Tensor, distinct: bool = False) -> Tensor:
    """For a method that writes: int64, with -1 for every slot that is to be skipped."""
    check = _checked_when_run if tracing() else _checked
    return check(name, slot_tensor(name, slots, lengths, distinct), lengths, distinct)


def _checked(name: str, slots: Tensor, lengths: Tensor, distinct: bool) -> Tensor:
    check_first_run(lengths)
    if slots.is_cpu:
        check_slot_values(name, slots.tolist(), lengths.shape[0], distinct=distinct)
    return slots.long().where((slots >= 0) & (slots < lengths.shape[0]), -1)


# As an operator, the checks run with a compiled program, and not while it is traced.
_checked_when_run = torch.library.custom_op("samebits::cache_slots", _checked, mutates_args=())
_checked_when_run.register_fake(lambda _, slots, *rest: torch.empty_like(slots, dtype=torch.int64))


class Writes(NamedTuple):
    """Dropping a skipped entry would wait for the GPU, so it repeats another entry's write."""

    entries: Tensor  # whose value each write takes
    slots: Tensor
    wanted: Tensor  # false if every entry is skipped; slot 0 is then given what it already holds

    def store(self, pool: Tensor, values: Tensor | int) -> None:
        """`values` has a row for each of `entries`, or is one number for all."""
        pool.index_put_((self.slots,), torch.where(self.wanted, values, pool[0]))


def writes_to(slots: Tensor) -> Writes:
    """`slots` isn't empty, and comes from `slots_to_change`."""
    kept = slots >= 0
    entries = torch.arange(slots.shape[0], device=slots.device).where(kept, kept.int().argmax())
    return Writes(entries, slots[entries].clamp(min=0), kept.any())
