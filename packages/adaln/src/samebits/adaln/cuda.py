"""The CUDA backend: hands tensors and sizes to the kernels in csrc/."""

import importlib

from torch import Tensor

from samebits.adaln.calls import Gradients, Modulate, Modulated, ModulateGrad
from samebits.adaln.layout import Layout, Tables, layout_of, tables_of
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
from samebits.core.cuda import DTYPE_CODES, Fields, launch

__all__ = ["modulate", "modulate_backward", "unsupported"]

_C = importlib.import_module("samebits.adaln._C")

MIN_THREADS = 32  # in a block. No bit depends on it, which the tests show by raising it


def modulate(call: Modulate, out: Modulated) -> None:
    if call.x.numel() == 0:
        return fill_without_tokens(call, out)
    tables = tables_of(call)
    layout = layout_of(call, tables)
    x, branch = inputs = token_views(call.x, call.branch)
    views = table_views(tables, call.rows_by, layout)
    forward = {
        "shape": _shape(layout, call.x.shape[1]),
        "x": _view(x),
        "branch": _view(branch),
        "tables": _tables(views),
        "index": _index(call.indices),
        "centred": call.norm == "layer",
        "eager": call.rounding == "eager",
        "eps": call.eps,
        "y": _output(out.y),
        "updated": _output(out.updated),
        "gate_copy": _output(out.gate_copy),
        "state": out.state,
    }
    aligned = all_aligned(layout.width, inputs + views)
    launch(_C.forward, call.x, call=forward, aligned=aligned, min_threads=MIN_THREADS)


def modulate_backward(call: ModulateGrad, out: Gradients) -> None:
    if call.state.numel() == 0:
        return fill_gradients_without_tokens(call, out)
    plan, on = plan_backward(call, out), call.state
    width = plan.layout.width
    x, branch, grad_y, grad_updated, grad_gate_copy = inputs = token_views(
        call.x, call.branch, call.grad_y, call.grad_updated, plan.grad_gate_by_token
    )
    views = table_views(plan.tables._replace(shift=None), call.rows_by, plan.layout)
    aligned = all_aligned(width, inputs + views)
    backward = {
        "shape": _shape(plan.layout, call.state.shape[1]),
        "state": call.state,
        "x": _view(x),
        "branch": _view(branch),
        "tables": _tables(views),
        "centred": call.norm == "layer",
        "inverse_width": 1 / width,
        "grad_y": _view(grad_y),
        "grad_updated": _view(grad_updated),
        "grad_gate_copy": _view(grad_gate_copy),
        "grad_x": _output(out.x),
        "grad_branch": _output(out.branch),
    }
    sums, used = tuple(allocate_partials(call, plan)), None

    tiling = one_pass_tiling(call, out, plan) if aligned else None
    done = summed = False
    if tiling is not None:
        also_sums = tiling is plan.tiling
        marks = allocate_used(call, plan) if also_sums else None
        done = launch(
            _C.tile_gradients,
            on,
            call=backward,
            tiling=tiling._asdict(),
            partials={"of": sums, "used": marks} if also_sums else None,
            min_threads=MIN_THREADS,
        )
        if done:
            summed, used = also_sums, marks
    if not done and (out.x is not None or _any(plan.per_token)):
        launch(
            _C.token_gradients,
            on,
            call=backward,
            per_token=_table_grads(plan.per_token),
            aligned=aligned,
            min_threads=MIN_THREADS,
        )

    tiles = {"tiling": plan.tiling._asdict(), "partials": {"of": sums, "used": used}}
    if any(plan.summed) and not summed:
        launch(_C.fold_tokens, on, call=backward, aligned=aligned, **tiles)
    if _any(plan.folded):
        (gate,) = token_views(plan.grad_gate_by_group)
        grads = _table_grads(plan.folded)
        launch(_C.fold_tiles, on, width=width, grad_gate=_view(gate), grads=grads, **tiles)


def _any(tables: Tables) -> bool:
    return any(table is not None for table in tables)


def _shape(layout: Layout, length: int) -> Fields:
    return {"tokens": layout.tokens, "length": length, "width": layout.width, "banks": layout.banks}


def _index(index: Tensor | None) -> Fields | None:
    if index is None:
        return None
    return {"data": index, "dtype": DTYPE_CODES[index.dtype], "period": index.numel()}


def _tables(views: list[View | None]) -> Fields:
    return dict(zip(Tables._fields, map(_view, views), strict=True))


def _table_grads(tables: Tables) -> Fields:
    return {"of": tuple(map(_output, tables))}


def _view(view: View | None) -> Fields | None:
    if view is None:
        return None
    size = view.tensor.itemsize
    return {
        "data": view.tensor,
        "dtype": DTYPE_CODES[view.tensor.dtype],
        "sample_stride": view.sample_stride * size,
        "position_stride": view.position_stride * size,
        "bank_stride": view.bank_stride * size,
    }


def _output(tensor: Tensor | None) -> Fields | None:
    """A contiguous tensor, or some of the columns of a matrix."""
    if tensor is None:
        return None
    stride = tensor.stride(0) if tensor.ndim == 2 else tensor.shape[-1]
    return {"data": tensor, "dtype": DTYPE_CODES[tensor.dtype], "stride": stride * tensor.itemsize}
