"""Checks the public functions' arguments, and brings them into the form that backends take."""

from typing import Any

import torch
from torch import Tensor

from samebits.adaln.calls import Modulate
from samebits.adaln.layout import layout_of, tables_of
from samebits.adaln.tables import Options
from samebits.core.arguments import (
    FLOATS,
    INTEGERS,
    check_choice,
    check_flag,
    check_number,
    check_plain_tensor,
    check_same_shape,
    check_shape,
)

_FLOAT32 = torch.finfo(torch.float32)
_INDEX_TYPES = (*INTEGERS, torch.bool)


def check_tokens(name: str, x: Any) -> None:
    check_plain_tensor(name, x, FLOATS)
    if x.ndim != 3 or x.shape[2] == 0:
        raise ValueError(f"{name} must be [B, S, H] with H at least 1, got {list(x.shape)}")


def check_branch(branch: Any, residual: Tensor) -> None:
    check_plain_tensor("branch", branch, FLOATS, residual.device)
    check_same_shape("branch", branch, "residual", residual)


def check_modulation(modulation: Tensor, x: Tensor, index: Tensor | None) -> None:
    batch, _, width = x.shape
    expected = (batch if index is None else 2 * batch, 3 * width)
    if modulation.shape != expected:
        form = "[B, 3H] without an index" if index is None else "[2B, 3H] with an index"
        raise ValueError(
            f"modulation must be {form}, which is {list(expected)} here; "
            f"got {list(modulation.shape)}"
        )


def check_norm(norm: Any, weight: Any, x: Tensor) -> None:
    check_choice("norm", norm, ("layer", "rms"))
    if weight is not None:
        check_plain_tensor("weight", weight, FLOATS, x.device)
        check_shape("weight", weight, x.shape[2:])


def check_orders(rounding: Any, grad_order: Any) -> None:
    check_choice("rounding", rounding, ("once", "eager"))
    check_choice("grad_order", grad_order, ("tiled", "sequential"))


def checked_options(
    norm: str | None, eps: Any, rounding: Any, grad_order: Any, validate: Any
) -> Options:
    """Without a norm, eps isn't used."""
    check_orders(rounding, grad_order)
    eps = 0.0 if norm is None else _checked_eps(eps)
    return norm, eps, rounding, grad_order, check_flag("validate", validate)


def _checked_eps(eps: Any) -> float:
    eps = check_number("eps", eps, 0.0, _FLOAT32.max)
    if eps < _FLOAT32.tiny:
        raise ValueError(
            f"eps must be at least {_FLOAT32.tiny:g}, got {eps}: less underflows in float32"
        )
    return eps


def checked_index(index: Any, x: Tensor) -> Tensor | None:
    if index is None:
        return None
    check_plain_tensor("index", index, _INDEX_TYPES, x.device)
    batch, length, _ = x.shape
    shape = index.shape
    if len(shape) not in (1, 2) or (len(shape) == 2 and shape[0] != 1 and shape[0] != batch):
        raise ValueError(
            f"index must be [S], [1, S] or [B, S] with B = {batch} and S = {length}, "
            f"got {list(shape)}"
        )
    if shape[-1] != length:
        cause = "longer" if shape[-1] > length else "shorter"
        raise ValueError(f"index is {cause} than the sequence: {shape[-1]} against {length}")
    usable = index.itemsize >= 4 or index.dtype is torch.bool
    return (index if usable else index.int()).contiguous()


def check_values(call: Modulate) -> None:
    """Reads the index, so on a GPU it waits, and runs only on request."""
    if call.indices is None or not (call.validate or call.x.is_cpu) or call.x.numel() == 0:
        return
    banks, index = layout_of(call, tables_of(call)).banks, call.indices.long()
    bad = index[(index < 0) | (index >= banks)]
    if bad.numel():
        raise ValueError(f"index must be in [0, {banks}), got {bad[0].item()}")
