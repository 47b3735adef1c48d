"""Backward: one pass over the rows, and a small sum for the weight's and the bias's gradients."""

import triton
import triton.language as tl

from samebits.core.availability import interpreting
from samebits.core.numerics.triton import pairwise_sum, rounded
from samebits.core.triton import Kernel, RowsArgument, aligned_start
from samebits.norm.calls import Gradients, NormalizeGrad
from samebits.norm.plan import BLOCK_COLUMNS, FoldGrid, fill_gradients_without_rows, shared_memory
from samebits.norm.triton.tiles import (
    activation,
    load_tile,
    load_vector,
    row_means,
    shared_arguments,
    spread,
    store_tile,
)

# The interpreter's time follows the number of programs.
SUM_COLUMNS = 1024 if interpreting() else 16


def normalize_backward(call: NormalizeGrad, out: Gradients) -> None:
    if call.x.numel() == 0:
        return fill_gradients_without_rows(out)
    views = {"x": call.x, "gate": call.gate, "grad_y": call.grad_y, "grad_total": call.grad_total}
    arguments = shared_arguments(call, views, weight=call.weight)
    grid, tile = FoldGrid(call.x), max(arguments["PADDED"], BLOCK_COLUMNS)
    weight_partials, bias_partials = grid.partials_of(out.weight), grid.partials_of(out.bias)
    # These fit in the registers that let two programs share an SM. Unasked, ptxas spills a few.
    is_light = arguments["ALIGNED"] and call.x.itemsize == call.grad_y.itemsize == 2
    _row_gradients(
        (grid.blocks,),
        **arguments,
        stats=call.stats.contiguous(),
        grad_x=out.x,
        narrow_grad_x=out.narrow_x,
        grad_gate=out.gate,
        weight_partials=weight_partials,
        bias_partials=bias_partials,
        ROWS=grid.folds_per_block,
        FOLDS=grid.folds,
        STAGES=_stages(call, tile),
        maxnreg=128 if is_light and not call.centred else None,
        num_warps=min(tile // (32 * 16), 16),
    )
    if out.weight is not None or out.bias is not None:
        _sum_partials(
            (-(-grid.width // SUM_COLUMNS),),
            weight_partials=weight_partials,
            bias_partials=bias_partials,
            count=grid.blocks,
            grad_weight=out.weight,
            grad_bias=out.bias,
            WIDTH=grid.width,
            MOST=grid.folds // grid.folds_per_block,
            COLUMNS=SUM_COLUMNS,
        )


def _stages(call: NormalizeGrad, tile: int) -> int:
    """Each stage after the first holds a tile of every input in shared memory."""
    if tile > 8192:  # the stages' addresses would spill
        return 1
    inputs = (call.x, call.gate, call.grad_y, call.grad_total, call.weight)
    stage_bytes = tile * sum(x.itemsize for x in inputs if x is not None)
    blocks_per_sm = 2 if tile == BLOCK_COLUMNS else 1
    room = shared_memory(call.x.get_device()) // blocks_per_sm - 8192  # less the sums' scratch
    return 1 + min(2, room // stage_bytes)


@Kernel
def _row_gradients(
    x: RowsArgument,
    gate: RowsArgument,
    grad_y: RowsArgument,
    grad_total: RowsArgument,
    weight: tl.tensor,
    stats: tl.tensor,
    rows: tl.int32,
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
    weight_sums = tl.zeros((ROWS, PADDED), tl.float32)
    bias_sums = tl.zeros((ROWS, PADDED), tl.float32)

    for first in tl.range(tl.program_id(0) * ROWS, rows, FOLDS, num_stages=STAGES):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        exists = (row < rows)[:, None]
        mask = exists & (column < WIDTH)
        n = load_tile(x, row, column, mask, ALIGNED).to(tl.float32)
        g = load_tile(grad_y, row, column, mask, ALIGNED).to(tl.float32)
        rstd = tl.load(stats + row[:, None] * (1 + CENTRED), mask=exists, other=0.0)
        if CENTRED:
            n -= tl.load(stats + row[:, None] * 2 + 1, mask=exists, other=0.0)
        n *= rstd
        scale, addend = 1.0, 0.0
        if weight is not None:  # read for each row, since holding it would cost registers
            scale = load_vector(weight, column, WEIGHT_DTYPE, WIDTH, ALIGNED) + weight_offset
        if grad_total is not None:
            addend = load_tile(grad_total, row, column, mask, ALIGNED).to(tl.float32)
        if gate is not None:
            value, slope = activation(load_tile(gate, row, column, mask, ALIGNED), SIGMOID)
            scaled = rounded(rounded(n, BEFORE) * scale, AFTER)
            store_tile(grad_gate, row, column, g * scaled * slope, mask, WIDTH, ALIGNED)
            g = rounded(g * value, AFTER)
        weight_sums += g * n  # a row past the end adds zeros
        bias_sums += g
        g *= scale
        along_n = n * spread(row_means(g * n, column, WIDTH), g)
        if CENTRED:
            g -= spread(row_means(g, column, WIDTH), g)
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
