"""Checks the `out=` of a function with several results, and gives its tensors for an `Op`."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from samebits.core.errors import ArgumentTypeError
from samebits.core.outputs import check_out

Layouts = Sequence[tuple[Sequence[int], torch.dtype]]  # each result's shape and dtype


def checked_out_tuple(
    out: Any, layouts: Layouts, device: torch.device, *, first_alone: bool = True
) -> tuple[Tensor, ...]:
    """`out` has a tensor for each result. With `first_alone`, it may be the first result's."""
    is_sequence = isinstance(out, (tuple, list))
    if first_alone and not is_sequence:
        check_out(out, *layouts[0], device)
        return (out,)
    if not is_sequence or len(out) != len(layouts):
        accepted = f"{'a tensor or ' if first_alone else ''}a tuple of {len(layouts)}"
        got = f"one of {len(out)}" if is_sequence else type(out).__name__
        raise ArgumentTypeError(f"out must be {accepted}, got {got}")
    for at, (tensor, layout) in enumerate(zip(out, layouts, strict=True)):
        check_out(tensor, *layout, device, f"out[{at}]")
    return tuple(out)


def checked_out_fields(
    out: Any, kind: type[Any], layouts: Layouts, device: torch.device
) -> tuple[Tensor, ...]:
    """`out` is a `kind`, the dataclass that the function returns."""
    if not isinstance(out, kind):
        raise TypeError(f"out must be a {kind.__name__}, got {type(out).__name__}")
    given = {field.name: getattr(out, field.name) for field in fields(out)}
    for (name, tensor), layout in zip(given.items(), layouts, strict=True):
        check_out(tensor, *layout, device, f"out.{name}")
    return tuple(given.values())
