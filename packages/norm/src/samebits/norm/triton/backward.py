"""Backward: one pass over the rows, and a small sum for the weight's and the bias's gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.numerics.triton import pairwise_sum, rounded
from samebits.core.triton import Kernel, RowsArgument, aligned_start
from samebits.norm import contract
from samebits.norm.calls import Gradients, NormalizeGrad
from samebits.norm.limits import fill_gradients_without_rows
from samebits.norm.triton.tiles import (
    activation,
    load_tile,
    load_vector,
    row_means,
    shared_arguments,
    store_tile,
)

MIN_TILE, PER_THREAD, STAGES = 4096, 16, 3
SUM_COLUMNS = 16


def normalize_backward(call: NormalizeGrad, out: Gradients) -> None:
    if call.x.numel() == 0:
        return fill_gradients_without_rows(out)
    views = {"x": call.x, "gate": call.gate, "grad_y": call.grad_y, "grad_total": call.grad_total}
    arguments = shared_arguments(call, views, weight=call.weight)
    width, tile = arguments["WIDTH"], max(arguments["PADDED"], MIN_TILE)
    tile_rows, folds = min(tile // arguments["PADDED"], 128), contract.fold_count(width)
    programs = -(-min(arguments["rows"], folds) // tile_rows)

    def partials_of(grad: Tensor | None) -> Tensor | None:
        return None if grad is None else grad.new_empty((programs, width), dtype=torch.float32)

    weight_partials, bias_partials = partials_of(out.weight), partials_of(out.bias)
    _row_gradients(
        (programs,),
        **arguments,
        stats=call.stats.contiguous(),
        grad_x=out.x,
        narrow_grad_x=out.narrow_x,
        grad_gate=out.gate,
        weight_partials=weight_partials,
        bias_partials=bias_partials,
        ROWS=tile_rows,
        FOLDS=folds,
        STAGES=STAGES,
        num_warps=min(tile // (32 * PER_THREAD), 16),
    )
    if out.weight is not None or out.bias is not None:
        _sum_partials(
            (-(-width // SUM_COLUMNS),),
            weight_partials=weight_partials,
            bias_partials=bias_partials,
            count=programs,
            grad_weight=out.weight,
            grad_bias=out.bias,
            WIDTH=width,
            MOST=folds // tile_rows,
            COLUMNS=SUM_COLUMNS,
        )


@Kernel
def _row_gradients(
    x: RowsArgument,
    gate: RowsArgument,
    grad_y: RowsArgument,
    grad_total: RowsArgument,
    weight: tl.tensor,
    stats: tl.tensor,
    rows: tl.int64,
    weight_offset: tl.float32,
    grad_x: tl.tensor,
    narrow_grad_x: tl.tensor,
    grad_gate: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    CENTRED: tl.constexpr,
    SIGMOID: tl.constexpr,
    WEIGHT_DTYPE: tl.constexpr,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    FOLDS: tl.constexpr,
    STAGES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: one program for ROWS neighbouring folds. It walks their rows, and then adds them up."""
    column = tl.arange(0, PADDED)[None, :]
    scale = 1.0
    if weight is not None:
        scale = load_vector(weight, column, WEIGHT_DTYPE, WIDTH, ALIGNED) + weight_offset
    weight_sums = tl.zeros((ROWS, PADDED), tl.float32)
    bias_sums = tl.zeros((ROWS, PADDED), tl.float32)

    for first in tl.range(tl.program_id(0).to(tl.int64) * ROWS, rows, FOLDS, num_stages=STAGES):
        row = first + tl.arange(0, ROWS)
        exists = (row < rows)[:, None]
        mask = exists & (column < WIDTH)
        n = load_tile(x, row, column, mask, ALIGNED).to(tl.float32)
        g = load_tile(grad_y, row, column, mask, ALIGNED).to(tl.float32)
        addend = 0.0
        if grad_total is not None:
            addend = load_tile(grad_total, row, column, mask, ALIGNED).to(tl.float32)
        rstd = tl.load(stats + row[:, None] * (1 + CENTRED), mask=exists, other=0.0)
        if CENTRED:
            n -= tl.load(stats + row[:, None] * 2 + 1, mask=exists, other=0.0)
        n *= rstd
        if gate is not None:
            value, slope = activation(load_tile(gate, row, column, mask, ALIGNED), SIGMOID)
            scaled = rounded(rounded(n, BEFORE) * scale, AFTER)
            store_tile(grad_gate, row, column, g * scaled * slope, mask, WIDTH, ALIGNED)
            g = rounded(g * value, AFTER)
        weight_sums += g * n  # a row past the end adds zeros
        bias_sums += g
        g *= scale
        along_n = n * row_means(g * n, column, WIDTH)
        if CENTRED:
            g -= row_means(g, column, WIDTH)
        grad = rounded((g - along_n) * rstd, grad_x.dtype.element_ty) + addend
        store_tile(grad_x, row, column, grad, mask, WIDTH, ALIGNED)
        store_tile(narrow_grad_x, row, column, grad, mask, WIDTH, ALIGNED)

    _store_partial(weight_partials, weight_sums, column, WIDTH, ALIGNED)
    _store_partial(bias_partials, bias_sums, column, WIDTH, ALIGNED)


@triton.jit
def _store_partial(
    partials: tl.tensor,
    sums: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    if partials is not None:
        start = aligned_start(partials, tl.program_id(0) * WIDTH, ALIGNED)
        tl.store(start + column, pairwise_sum(sums), mask=column < WIDTH)


@Kernel
def _sum_partials(
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    count: tl.int32,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    WIDTH: tl.constexpr,
    MOST: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: one program for COLUMNS columns. It adds their `count` partial sums, pairwise."""
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    partial = tl.arange(0, MOST)[:, None]
    at, mask = partial * WIDTH + column, (partial < count) & (column < WIDTH)
    if grad_weight is not None:
        weight_terms = tl.load(weight_partials + at, mask=mask, other=0.0)
    if grad_bias is not None:
        bias_terms = tl.load(bias_partials + at, mask=mask, other=0.0)
        tl.store(grad_bias + column, pairwise_sum(bias_terms), mask=column < WIDTH)
    if grad_weight is not None:
        tl.store(grad_weight + column, pairwise_sum(weight_terms), mask=column < WIDTH)
