"""Forward: a program holds one token's row in registers."""

import triton
import triton.language as tl

from samebits.adaln.calls import Modulate, Modulated
from samebits.adaln.layout import layout_of, tables_of
from samebits.adaln.plan import fill_without_tokens
from samebits.adaln.triton.rows import (
    STATE_WIDTH,
    ViewArgument,
    load_raw,
    load_row,
    rounded_like,
    store_row,
    token_coord,
    view_arguments,
    warps_for,
)
from samebits.adaln.views import all_aligned, table_views, token_views
from samebits.core.numerics.triton import divide, nan, sqrt, tree_sum
from samebits.core.triton import Kernel, next_power_of_2

COLUMNS_PER_THREAD = 32


def modulate(call: Modulate, out: Modulated) -> None:
    if call.x.numel() == 0:
        return fill_without_tokens(call, out)
    tables = tables_of(call)
    layout = layout_of(call, tables)
    views = token_views(call.x, call.branch) + table_views(tables, call.rows_by, layout)
    x, branch, shift, scale, gate, weight = view_arguments(views)
    _modulate(
        (layout.tokens,),
        x=x,
        branch=branch,
        shift=shift,
        scale=scale,
        gate=gate,
        weight=weight,
        index=call.indices,
        period=0 if call.indices is None else call.indices.numel(),
        length=call.x.shape[1],
        banks=layout.banks,
        eps=call.eps,
        y=out.y,
        updated=out.updated,
        gate_copy=out.gate_copy,
        state=out.state,
        CENTRED=call.norm == "layer",
        EAGER=call.rounding == "eager",
        WIDTH=layout.width,
        PADDED=next_power_of_2(layout.width),
        ALIGNED=all_aligned(layout.width, views),
        num_warps=warps_for(layout.width, COLUMNS_PER_THREAD),
    )


@triton.jit
def _mean(values: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    total = tree_sum(tl.where(column < WIDTH, values, 0.0)[None, :])
    return divide(tl.sum(total), WIDTH * 1.0)  # `tl.sum` gives a scalar, free of any layout


@triton.jit
def _nan_bits_where(bad_index: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Works on the bits, so that every other value is copied exactly, a signalling NaN included."""
    integer: tl.constexpr = tl.int32 if values.dtype == tl.float32 else tl.int16
    bits = values.to(integer, bitcast=True) | tl.where(bad_index, -1, 0).to(integer)
    return bits.to(values.dtype, bitcast=True)


@Kernel
def _modulate(
    x: ViewArgument,
    branch: ViewArgument,
    shift: ViewArgument,
    scale: ViewArgument,
    gate: ViewArgument,
    weight: ViewArgument,
    index: tl.tensor,
    period: tl.int32,
    length: tl.int32,
    banks: tl.int32,
    eps: tl.float32,
    y: tl.tensor,
    updated: tl.tensor,
    gate_copy: tl.tensor,
    state: tl.tensor,
    CENTRED: tl.constexpr,
    EAGER: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: one program a token. It adds any gate * branch, then normalizes and modulates.

    It saves the state for backward: (mean, rstd, bank, +0 or NaN for a bad index).
    """
    token, column = tl.program_id(0), tl.arange(0, PADDED)
    bank = tl.zeros((), tl.int32)
    coord, bad_index = token_coord(token, length, bank), bank != 0
    values = load_row(x, coord, column, WIDTH, ALIGNED)
    if branch is not None:
        product = load_row(branch, coord, column, WIDTH, ALIGNED)
    if index is not None:
        given_index = tl.load(index + token % period).to(tl.int64)
        bad_index = (given_index < 0) | (given_index >= banks)
        bank = tl.where(bad_index, 0, given_index).to(tl.int32)
        coord = token_coord(token, length, bank)
    zero_or_nan = tl.where(bad_index, nan(), 0.0)

    if branch is not None:
        product *= load_row(gate, coord, column, WIDTH, ALIGNED)
        values = tl.where(bad_index, nan(), values + rounded_like(product, x.data, EAGER))
        store_row(updated, token, column, values, WIDTH, ALIGNED)
        values = rounded_like(values, x.data)
    elif gate_copy is not None:
        if index is not None:
            bits = _nan_bits_where(bad_index, load_raw(gate, coord, column, WIDTH, ALIGNED))
            store_row(gate_copy, token, column, bits, WIDTH, ALIGNED)
        elif coord[1] == 0:
            bits = load_raw(gate, coord, column, WIDTH, ALIGNED)
            store_row(gate_copy, coord[0], column, bits, WIDTH, ALIGNED)

    mean, rstd = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    if y is not None:
        if CENTRED:
            mean = _mean(values, column, WIDTH)
            values -= mean
        rstd = divide(1.0, sqrt(_mean(values * values, column, WIDTH) + eps)) + zero_or_nan
        values *= rstd
        if weight is not None:
            values *= load_row(weight, coord, column, WIDTH, ALIGNED)
        one_plus_scale = rounded_like(
            1.0 + load_row(scale, coord, column, WIDTH, ALIGNED), y, EAGER
        )
        values = rounded_like(rounded_like(values, y, EAGER) * one_plus_scale, y, EAGER)
        if shift is not None:
            values += load_row(shift, coord, column, WIDTH, ALIGNED)
        store_row(y, token, column, values, WIDTH, ALIGNED)
    field = tl.arange(0, STATE_WIDTH)
    last_fields = tl.where(field == 2, bank.to(tl.float32), zero_or_nan)
    fields = tl.where(field == 0, mean, tl.where(field == 1, rstd, last_fields))
    tl.store(state + token.to(tl.int64) * STATE_WIDTH + field, fields)
