"""The two kernels of `combine`."""

import triton
import triton.language as tl

from samebits.core.numerics.triton import nan, pairwise_sum
from samebits.core.triton import (
    Kernel,
    RowsArgument,
    aligned_start,
    row_and_tile,
    row_start,
    undisguised,
    whole_vectors,
)
from samebits.moe import contract
from samebits.moe.calls import Combine, CombineGrad, CombineGrads, Single
from samebits.moe.triton.rows import load_at, narrow_rows, wide_rows

_PARTIAL_SUMS = tl.constexpr(contract.PARTIAL_SUMS)
_COLUMNS, _CHOICES_IN_FLIGHT = tl.constexpr(1024), tl.constexpr(4)  # forward
_ROWS, _PARTS_IN_FLIGHT = tl.constexpr(8), tl.constexpr(2)  # backward


def combine(call: Combine, out: Single) -> None:
    (count, width), k = call.rows.shape, call.order.shape[-1]
    if count:
        tiles = triton.cdiv(width, _COLUMNS.value)
        _forward(
            (count // k * tiles,),
            **wide_rows(rows=call.rows),
            **narrow_rows(weights=call.weights, order=call.order),
            result=out.result,
            k=k,
            count=count,
            width=width,
            tiles=tiles,
        )


def combine_backward(call: CombineGrad, out: CombineGrads) -> None:
    if count := call.order.numel():
        _backward(
            (triton.cdiv(count, _ROWS.value),),
            **wide_rows(upstream=call.upstream, rows=call.rows),
            **narrow_rows(weights=call.weights, order=call.order),
            **out._asdict(),
            k=call.order.shape[-1],
            count=count,
            width=call.upstream.shape[-1],
            num_warps=_ROWS.value,
        )


@Kernel
def _forward(
    rows: RowsArgument,
    weights: RowsArgument,
    order: RowsArgument,
    result: tl.tensor,
    k: tl.int32,
    count: tl.int32,
    width: tl.int32,
    tiles: tl.int32,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: tokens x column tiles."""
    token, tile = row_and_tile(tiles)
    column = tile * _COLUMNS + tl.arange(0, _COLUMNS)
    inside = column < whole_vectors(width, result, ALIGNED)
    order_start = row_start(order, token, False)
    if weights is not None:
        weights_start = row_start(weights, token, False)
    total = tl.zeros((_COLUMNS,), tl.float32)
    for first in range(0, k, _CHOICES_IN_FLIGHT):
        for j in tl.static_range(_CHOICES_IN_FLIGHT):
            present = first + j < k
            row, dropped, broken = _decoded(tl.load(order_start + first + j, present, -1), count)
            values = tl.load(_start(rows, row, ALIGNED) + column, inside & ~dropped, other=0)
            weight = 1.0
            if weights is not None:
                weight = tl.load(weights_start + first + j, present, other=0).to(tl.float32)
            # The total is never -0, so adding +0 leaves it as it is.
            total += _factor(weight, dropped, broken) * values.to(tl.float32)
    tl.store(aligned_start(result, token * width, ALIGNED) + column, total, inside)


@Kernel
def _backward(
    upstream: RowsArgument,
    rows: RowsArgument,
    weights: RowsArgument,
    order: RowsArgument,
    grad_rows: tl.tensor,
    grad_weights: tl.tensor,
    k: tl.int32,
    count: tl.int32,
    width: tl.int32,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: blocks of choices. A program writes their rows' gradients, and sums their weights'."""
    choice = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    present, token = choice < count, choice // k
    row, dropped, broken = _decoded(load_at(order, token, choice % k, present), count)
    factor = _factor(load_at(weights, token, choice % k, present).to(tl.float32), dropped, broken)
    upstream_start = row_start(upstream, token.to(tl.int64), ALIGNED)[:, None]
    end = whole_vectors(width, upstream.data, ALIGNED)

    sums = tl.zeros((_ROWS, _PARTIAL_SUMS), tl.float32)
    for first in range(0, width, _PARTS_IN_FLIGHT * _PARTIAL_SUMS):
        all_grads: tl.tuple = ()  # stored after the loads, which couldn't otherwise overlap
        for part in tl.static_range(_PARTS_IN_FLIGHT):
            column = first + part * _PARTIAL_SUMS + tl.arange(0, _PARTIAL_SUMS)[None, :]
            wanted = (present & ~dropped)[:, None] & (column < end)
            grads = tl.load(upstream_start + column, wanted, other=0).to(tl.float32)
            if rows is not None:
                values = tl.load(_start(rows, row, ALIGNED)[:, None] + column, wanted, other=0)
                sums += grads * values.to(tl.float32)
            all_grads += (grads,)
        if grad_rows is not None:
            targets = aligned_start(grad_rows, row * width, ALIGNED)[:, None]
            for part in tl.static_range(_PARTS_IN_FLIGHT):
                column = first + part * _PARTIAL_SUMS + tl.arange(0, _PARTIAL_SUMS)[None, :]
                inside = present[:, None] & (column < end)
                tl.store(targets + column, all_grads[part] * factor[:, None], inside)
    if rows is not None:
        dots = tl.reshape(pairwise_sum(tl.trans(sums)), (_ROWS,))
        tl.store(grad_weights + choice, tl.where(broken, nan(), dots), present)


@triton.jit
def _decoded(entry: tl.tensor, count: tl.tensor) -> tl.tuple:
    """An entry of `order`: its row, whether it is dropped, and whether it names no row."""
    row = tl.maximum(entry, -1 - entry)
    broken = row >= count
    return tl.where(broken, 0, row).to(tl.int64), (entry < 0) & ~broken, broken


@triton.jit
def _factor(weight: tl.tensor, dropped: tl.tensor, broken: tl.tensor) -> tl.tensor:
    return tl.where(broken, nan(), tl.where(dropped, 0.0, weight))


@triton.jit
def _start(rows: RowsArgument, row: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """`row_start` for two dimensions, without its branch."""
    return aligned_start(rows.data, row * undisguised(rows.inner_stride), ALIGNED)
