"""The CUDA backend: hands pointers and sizes to the kernels in csrc/."""

import importlib

from torch import Tensor

from samebits.adaln.calls import Gradients, Modulate, Modulated, ModulateGrad
from samebits.adaln.layout import Tables, layout_of, tables_of
from samebits.adaln.plan import (
    allocate_partials,
    allocate_used,
    fill_gradients_without_tokens,
    fill_without_tokens,
    one_pass_tiling,
    plan_backward,
    unsupported,
)
from samebits.adaln.views import View, all_aligned, table_views, token_views
from samebits.core.cuda import DTYPE_CODES, pointer, stream_struct

__all__ = ["modulate", "modulate_backward", "unsupported"]

_C = importlib.import_module("samebits.adaln._C")

MIN_THREADS = 32  # in a block. No bit depends on it, which the tests show by raising it


def modulate(call: Modulate, out: Modulated) -> None:
    if call.x.numel() == 0:
        return fill_without_tokens(call, out)
    tables = tables_of(call)
    layout, index = layout_of(call, tables), call.indices
    views = token_views(call.x, call.branch) + table_views(tables, call.rows_by, layout)
    x, branch, *table_structs = map(_view_struct, views)
    arguments = (
        (layout.tokens, call.x.shape[1], layout.width, layout.banks),
        x,
        branch,
        table_structs,
        (0, 0, 0) if index is None else (index.data_ptr(), DTYPE_CODES[index.dtype], index.numel()),
        call.norm == "layer",
        call.rounding == "eager",
        call.eps,
        *map(_output_struct, (out.y, out.updated, out.gate_copy)),
        out.state.data_ptr(),
    )
    aligned = all_aligned(layout.width, views)
    _C.forward(arguments, aligned, MIN_THREADS, stream_struct(call.x))


def modulate_backward(call: ModulateGrad, out: Gradients) -> None:
    if call.state.numel() == 0:
        return fill_gradients_without_tokens(call, out)
    plan, stream = plan_backward(call, out), stream_struct(call.state)
    width = plan.layout.width
    inputs = token_views(
        call.x, call.branch, call.grad_y, call.grad_updated, plan.grad_gate_by_token
    )
    tables = table_views(plan.tables._replace(shift=None), call.rows_by, plan.layout)
    aligned = all_aligned(width, inputs + tables)
    x, branch, *upstream = map(_view_struct, inputs)
    arguments = (
        (plan.layout.tokens, call.state.shape[1], width, plan.layout.banks),
        call.state.data_ptr(),
        x,
        branch,
        tuple(map(_view_struct, tables)),
        call.norm == "layer",
        1 / width,
        *upstream,
        _output_struct(out.x),
        _output_struct(out.branch),
    )
    sums, used = allocate_partials(call, plan), None

    tiling = one_pass_tiling(call, out, plan) if aligned else None
    done = folded = False
    if tiling is not None:
        folds = tiling is plan.tiling
        marks = allocate_used(call, plan) if folds else None
        partials = tuple(map(pointer, (*sums, marks))) if folds else (0,) * 5
        if done := _C.tile_gradients(arguments, tiling, partials, MIN_THREADS, stream):
            folded, used = folds, marks
    if not done and (out.x is not None or _any(plan.per_token)):
        _C.token_gradients(arguments, _outputs(plan.per_token), aligned, MIN_THREADS, stream)

    partials = tuple(map(pointer, (*sums, used)))
    if any(plan.summed) and not folded:
        _C.fold_tokens(arguments, plan.tiling, partials, aligned, stream)
    if _any(plan.folded):
        (gate,) = token_views(plan.grad_gate_by_group)
        _C.fold_tiles(
            plan.tiling, width, partials, _view_struct(gate), _outputs(plan.folded), stream
        )


def _any(tables: Tables) -> bool:
    return any(table is not None for table in tables)


def _outputs(tables: Tables) -> tuple[tuple[int, ...], ...]:
    return tuple(map(_output_struct, tables))


def _view_struct(view: View | None) -> tuple[int, ...]:
    if view is None:
        return 0, 0, 0, 0, 0
    tensor, sample, position, bank = view
    size = tensor.itemsize
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], sample * size, position * size, bank * size


def _output_struct(tensor: Tensor | None) -> tuple[int, ...]:
    """A contiguous tensor, or some of the columns of a matrix."""
    if tensor is None:
        return 0, 0, 0
    stride = tensor.stride(0) if tensor.ndim == 2 else tensor.shape[-1]
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], stride * tensor.itemsize
