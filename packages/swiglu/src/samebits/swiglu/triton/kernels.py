"""The two kernels. Backward recomputes the sigmoid, which costs less than reading it."""

from typing import Any

import triton
import triton.language as tl

from samebits.core.numerics import f32
from samebits.core.triton import TRITON_DTYPES, Kernel, RowsArgument
from samebits.swiglu.calls import Activate, ActivateGrad, Activation, Grads, is_variant
from samebits.swiglu.triton.elements import gate_factor, gate_gradient, up_factor
from samebits.swiglu.triton.tiles import Tile, load, plan, program_tile, store, tile_columns


def activate(call: Activate, out: Activation) -> None:
    if call.gate.numel():
        grid, tiles = plan(call, gate=call.gate, up=call.up)
        _forward(grid, result=out.result, **tiles, **_formula(call))


def activate_backward(call: ActivateGrad, out: Grads) -> None:
    if call.gate.numel():
        grid, tiles = plan(call, gate=call.gate, up=call.up, grad_output=call.upstream)
        _backward(grid, **out._asdict(), **tiles, **_formula(call))


def _formula(call: Activate | ActivateGrad) -> dict[str, Any]:
    return {
        "alpha": call.alpha,
        "up_offset": f32(call.up_offset) or -0.0,
        "limit": call.limit,
        "limit_after_silu": int(call.limit_after_silu),
        "VARIANT": is_variant(call),
        "ROUNDING": TRITON_DTYPES[call.gate.dtype] if call.eager else tl.float32,
    }


@Kernel
def _forward(
    gate: RowsArgument,
    up: RowsArgument,
    result: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    alpha: tl.float32,
    up_offset: tl.float32,
    limit: tl.float32,
    limit_after_silu: tl.int32,
    VARIANT: tl.constexpr,
    ROUNDING: tl.constexpr,
    HALVES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: row blocks x column tiles. A program stores one tile of the result."""
    tile = program_tile(count, width, ROWS, COLUMNS)
    columns = tile_columns(gate.data, COLUMNS, INTERLEAVED)
    gates, ups = _load_inputs(gate, up, width, tile, columns, HALVES, INTERLEAVED, ALIGNED)
    values, _, _ = gate_factor(gates, alpha, limit, limit_after_silu, VARIANT, ROUNDING)
    if HALVES or INTERLEAVED or up is not None:
        values *= up_factor(ups, up_offset, limit, VARIANT, ROUNDING)[0]
    store(result, tile.rows * width, tile, columns, values, 1, ALIGNED)


@Kernel
def _backward(
    gate: RowsArgument,
    up: RowsArgument,
    grad_output: RowsArgument,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    alpha: tl.float32,
    up_offset: tl.float32,
    limit: tl.float32,
    limit_after_silu: tl.int32,
    VARIANT: tl.constexpr,
    ROUNDING: tl.constexpr,
    HALVES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: row blocks x column tiles. A program stores a tile of each gradient that isn't None."""
    tile = program_tile(count, width, ROWS, COLUMNS)
    columns = tile_columns(gate.data, COLUMNS, INTERLEAVED)
    gates, ups = _load_inputs(gate, up, width, tile, columns, HALVES, INTERLEAVED, ALIGNED)
    grad_outputs = load(grad_output, 0, tile, columns, 1, ALIGNED)
    value, slope, gate_clamped = gate_factor(
        gates, alpha, limit, limit_after_silu, VARIANT, ROUNDING
    )
    if HALVES or INTERLEAVED or up is not None:
        ups, up_clamped = up_factor(ups, up_offset, limit, VARIANT, ROUNDING)
        grad_gates = tl.where(gate_clamped, 0.0, gate_gradient(slope, ups, grad_outputs, ROUNDING))
        grad_ups = tl.where(up_clamped, 0.0, grad_outputs * value)
    else:
        grad_gates = grad_outputs * slope

    starts = tile.rows * width
    if INTERLEAVED:
        both = tl.reshape(tl.join(grad_gates, grad_ups), (ROWS, 2 * COLUMNS))
        store(grad_gate, 2 * starts, tile, tl.arange(0, 2 * COLUMNS), both, 2, ALIGNED)
    elif HALVES:
        store(grad_gate, 2 * starts, tile, columns, grad_gates, 1, ALIGNED)
        store(grad_gate, 2 * starts + width, tile, columns, grad_ups, 1, ALIGNED)
    else:
        if grad_gate is not None:
            store(grad_gate, starts, tile, columns, grad_gates, 1, ALIGNED)
        if grad_up is not None:
            store(grad_up, starts, tile, columns, grad_ups, 1, ALIGNED)


@triton.jit
def _load_inputs(
    gate: RowsArgument,
    up: RowsArgument,
    width: tl.tensor,
    tile: Tile,
    columns: tl.tensor,
    HALVES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """The tile's gates and ups. For `silu`, which has no up, the second is a placeholder."""
    if INTERLEAVED:
        both = load(gate, 0, tile, tl.arange(0, 2 * columns.shape[0]), 2, ALIGNED)
        gates, ups = tl.split(tl.reshape(both, (both.shape[0], columns.shape[0], 2)))
    else:
        gates = load(gate, 0, tile, columns, 1, ALIGNED)
        ups = gates
        if HALVES:
            ups = load(gate, width, tile, columns, 1, ALIGNED)
        elif up is not None:
            ups = load(up, 0, tile, columns, 1, ALIGNED)
    return gates, ups
