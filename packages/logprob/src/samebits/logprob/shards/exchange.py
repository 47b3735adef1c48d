"""The collectives. They are functional ones, so that torch.compile can trace them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

from samebits.logprob.contract import MAX_VOCABULARY


def check_group(group: Any) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup that holds this rank, got {type(group).__name__}"
        )


def gathered(tensor: Tensor, group: Any) -> Tensor:
    """Every rank's tensor, joined along the first dimension. `group` may be a group's name."""
    return collectives.wait_tensor(collectives.all_gather_tensor(tensor, 0, group))


def exchanged_offset(width: int, device: torch.device, group: dist.ProcessGroup) -> int:
    """The sum of the lower ranks' widths. It waits for the device."""
    widths = gathered(torch.full((1,), width, device=device), group).tolist()
    if not 0 < sum(widths) <= MAX_VOCABULARY:
        raise ValueError(f"group must hold from 1 to {MAX_VOCABULARY} ids, got widths {widths}")
    return sum(widths[: group.rank()])


def sum_in_rank_order(addend: Tensor, dtype: torch.dtype, group: Any, ranks: int) -> Tensor:
    """The ranks' float32 tensors, added in rank order and rounded once, on every rank.

    An all-reduce picks its order by size and position. Here each rank adds one slice.
    """
    flat = addend.flatten()
    if padding := -flat.numel() % ranks:
        flat = torch.nn.functional.pad(flat, (0, padding))
    pieces = collectives.wait_tensor(collectives.all_to_all_single(flat, None, None, group))
    total, *later = pieces.view(ranks, flat.numel() // ranks).unbind()
    for piece in later:
        total = total + piece
    return gathered(total.to(dtype), group)[: addend.numel()].view(addend.shape)
