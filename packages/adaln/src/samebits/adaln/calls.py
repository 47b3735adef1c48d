"""What every backend implements: `modulate(call, out)` and `modulate_backward(call, out)`.

Every public function is this one step with some of its parts: a residual update, a norm with its
modulation, and a copy of the gate.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import contiguous_like

# A token's state is all that backward needs of it: its mean, its rstd, its bank, and +0. A bad
# index has bank 0, and NaN for the rstd and the +0.
STATE_WIDTH = 4


class Modulate(NamedTuple):
    x: Tensor
    branch: Tensor | None  # asks for the residual update
    modulation: Tensor | None  # shift, scale and gate side by side; asks for the copy of the gate
    shift: Tensor | None
    scale: Tensor | None
    gate: Tensor | None
    weight: Tensor | None
    indices: Tensor | None  # contiguous; int32, int64 or bool
    # A table has rows for each "sample" or "token", or is "shared" by the samples. Where each
    # sample has several, they come bank by bank.
    rows_by: str
    norm: str | None
    eps: float
    rounding: str
    grad_order: str
    validate: bool


class Modulated(NamedTuple):
    y: Tensor | None
    updated: Tensor | None
    gate_copy: Tensor | None
    state: Tensor


class ModulateGrad(NamedTuple):
    """A part of the step that has no upstream gradient is left out, with its inputs."""

    state: Tensor
    x: Tensor | None  # what the norm read
    branch: Tensor | None
    modulation: Tensor | None
    shift: Tensor | None
    scale: Tensor | None
    gate: Tensor | None
    weight: Tensor | None
    grad_y: Tensor | None
    grad_updated: Tensor | None
    grad_gate_copy: Tensor | None
    rows_by: str
    norm: str | None
    grad_order: str
    indexed: bool
    needs_inputs: bool  # x or branch
    needs_tables: bool  # any of them, or the weight


class Gradients(NamedTuple):
    x: Tensor | None
    branch: Tensor | None
    modulation: Tensor | None
    shift: Tensor | None
    scale: Tensor | None
    gate: Tensor | None
    weight: Tensor | None


def allocate_modulated(call: Modulate) -> Modulated:
    batch, length, width = call.x.shape
    gate_copy = None
    if call.modulation is not None:
        gate_copy = call.modulation.new_empty((batch, 1 if call.indices is None else length, width))
    return Modulated(
        None if call.norm is None else _like(call.x),
        None if call.branch is None else _like(call.x),
        gate_copy,
        call.x.new_empty((batch, length, STATE_WIDTH), dtype=torch.float32),
    )


def allocate_gradients(call: ModulateGrad) -> Gradients:
    x = branch = None
    if call.needs_inputs or call.branch is not None:  # the gate's gradient is made from x's
        x = _like(call.grad_updated if call.x is None else call.x)
    if call.needs_inputs:
        branch = _like(call.branch)
    if not call.needs_tables:
        return Gradients(x, branch, None, None, None, None, None)
    tables = (call.modulation, call.shift, call.scale, call.gate, call.weight)
    return Gradients(x, branch, *map(_like, tables))


def _like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else contiguous_like(tensor)
