"""What the two kernel backends share: their domain, and backward's plan."""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.adaln.calls import Gradients, Modulate, Modulated, ModulateGrad
from samebits.adaln.layout import Layout, Tables, Tiling, layout_of, tables_of, tiling_of
from samebits.core.cuda import multiprocessors

MAX_WIDTH = 16384
MAX_TOKENS = 2**31 - 2**10

ONE_PASS_WIDTH = 6144  # a wider row's sums don't fit a block's registers
ONE_PASS_TILE = 256
INPUTS_TILE = 16  # positions, where a pass makes no sums
_NO_TABLES = Tables(None, None, None, None)


class Plan(NamedTuple):
    layout: Layout
    tables: Tables
    per_token: Tables  # gradients with a row for each token, which are written directly
    folded: Tables  # the other gradients
    summed: tuple[bool, ...]  # which of those have terms from the tokens
    tiling: Tiling
    grad_gate_by_token: Tensor | None  # the upstream gradient of a copied gate
    grad_gate_by_group: Tensor | None


def unsupported(call: Modulate | ModulateGrad) -> str | None:
    """Backward is asked too: in a compiled program it chooses its backend again."""
    batch, length, _ = call[0].shape
    table = next(each for each in (call.modulation, call.scale, call.gate) if each is not None)
    width = table.shape[-1] // (1 if call.modulation is None else 3)
    if width > MAX_WIDTH:
        return f"H is {width}, and the kernels take at most {MAX_WIDTH}"
    if batch * length > MAX_TOKENS:
        return f"there are {batch * length} tokens, and the kernels take at most {MAX_TOKENS}"
    return None


def fill_without_tokens(call: Modulate, out: Modulated) -> None:
    """With S = 0, a shared gate is the only output that has elements."""
    gate = tables_of(call).gate
    if gate is not None and out.gate_copy is not None and call.indices is None:
        out.gate_copy.detach().copy_(gate.detach()[:, None])


def fill_gradients_without_tokens(call: ModulateGrad, out: Gradients) -> None:
    for grad in out:
        if grad is not None:
            grad.zero_()
    gate = tables_of(out).gate
    if gate is not None and call.grad_gate_copy is not None and not call.indexed:
        gate.add_(call.grad_gate_copy.detach()[:, 0])


def plan_backward(call: ModulateGrad, out: Gradients) -> Plan:
    tables, grads = tables_of(call), tables_of(out)
    layout = layout_of(call, tables)
    per_token, folded = _NO_TABLES, grads
    if call.rows_by == "token":
        per_token, folded = grads._replace(weight=None), _NO_TABLES._replace(weight=grads.weight)
    upstream = call.grad_gate_copy
    by_token, by_group = (upstream, None) if call.indexed else (None, upstream)
    has_grad_y = call.grad_y is not None
    has_terms = (
        has_grad_y,
        has_grad_y,
        call.branch is not None or by_token is not None,
        has_grad_y,
    )
    summed = tuple(has and grad is not None for has, grad in zip(has_terms, folded, strict=True))
    return Plan(
        layout, tables, per_token, folded, summed, tiling_of(call, layout), by_token, by_group
    )


def one_pass_tiling(call: ModulateGrad, out: Gradients, plan: Plan) -> Tiling | None:
    """The tiles in which to write the inputs' gradients; None to go token by token.

    If that is `plan.tiling`, the same pass makes the partial sums. No bit depends on the choice.
    """
    layout, tiling = plan.layout, plan.tiling
    if out.x is None or call.rows_by == "token" or layout.width > ONE_PASS_WIDTH:
        return None
    if any(plan.summed) and tiling.tile <= ONE_PASS_TILE:
        # A few long tiles would leave most of the GPU idle.
        enough = 3 * tiling.groups * tiling.tiles >= multiprocessors(call.state.get_device())
        if tiling.tile <= 64 or enough:
            return tiling
    tile = INPUTS_TILE
    if layout.banks > tile:
        return None
    return Tiling(layout.groups, layout.length, layout.banks, tile, -(-layout.length // tile))


def allocate_partials(call: ModulateGrad, plan: Plan) -> list[Tensor | None]:
    """For each table, one row of sums a fold."""
    shape = (plan.tiling.folds, plan.layout.width)
    return [call.state.new_empty(shape) if summed else None for summed in plan.summed]


def allocate_used(call: ModulateGrad, plan: Plan) -> Tensor | None:
    """Marks the folds that have a token, so that the others' sums are never written or read."""
    if plan.tiling.banks == 1:
        return None
    return call.state.new_empty(plan.tiling.folds, dtype=torch.bool)
