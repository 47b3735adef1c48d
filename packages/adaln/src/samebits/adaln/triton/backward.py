"""The gradients of x and the branch. folds.py explains how the tables' gradients are summed."""

import triton
import triton.language as tl

from samebits.adaln.calls import Gradients, ModulateGrad
from samebits.adaln.plan import (
    allocate_partials,
    allocate_used,
    fill_gradients_without_tokens,
    one_pass_tiling,
    plan_backward,
)
from samebits.adaln.triton.folds import fold_range, fold_tiles, fold_tokens
from samebits.adaln.triton.rows import (
    STATE_WIDTH,
    Operands,
    load_row,
    rounded_like,
    store_row,
    token_coord,
    view_arguments,
    warps_for,
)
from samebits.adaln.views import all_aligned, table_views, token_views
from samebits.core.numerics.triton import pairwise_sum
from samebits.core.triton import Kernel, next_power_of_2

TILE_COLUMNS_PER_THREAD = 32
TOKEN_COLUMNS_PER_THREAD = 16
_PIPELINE_BYTES = 96 * 1024  # of shared memory for prefetching; every supported GPU has it
MAX_STAGES = 4


def modulate_backward(call: ModulateGrad, out: Gradients) -> None:
    if call.state.numel() == 0:
        return fill_gradients_without_tokens(call, out)
    plan = plan_backward(call, out)
    layout, width = plan.layout, plan.layout.width
    inputs = token_views(
        call.x, call.branch, call.grad_y, call.grad_updated, plan.grad_gate_by_token
    )
    views = inputs + table_views(plan.tables, call.rows_by, layout)[1:]
    operands = Operands._make([*view_arguments(views), call.state, out.x, out.branch])
    aligned = all_aligned(width, views)
    common = {
        "operands": operands,
        "length": call.state.shape[1],
        "CENTRED": call.norm == "layer",
        "WIDTH": width,
        "PADDED": next_power_of_2(width),
        "ALIGNED": aligned,
    }
    sums, used = allocate_partials(call, plan), None

    tiling = one_pass_tiling(call, out, plan) if aligned else None
    folded = tiling is plan.tiling
    if tiling is not None:
        used = allocate_used(call, plan) if folded else None
        stage = next_power_of_2(width) * sum(
            each.tensor.itemsize for each in inputs if each is not None
        )
        _tile_gradients(
            (tiling.folds,),
            **common,
            group_length=tiling.length,
            banks=tiling.banks,
            tile=tiling.tile,
            partials=tuple(sums) if folded else (None,) * 4,
            used=used,
            STAGES=min(MAX_STAGES, 1 + _PIPELINE_BYTES // stage),
            num_warps=warps_for(width, TILE_COLUMNS_PER_THREAD),
        )
    elif out.x is not None or any(grad is not None for grad in plan.per_token):
        warps = warps_for(width, TOKEN_COLUMNS_PER_THREAD)
        _token_gradients((layout.tokens,), **common, grads=tuple(plan.per_token), num_warps=warps)

    if any(plan.summed) and not folded:
        fold_tokens(plan, operands, call.state.shape[1], sums, aligned)
    if any(grad is not None for grad in plan.folded):
        fold_tiles(plan, sums, used)


@triton.jit
def _load_tables(
    operands: Operands,
    coord: tl.tuple,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    one_plus_scale, gate, weight = 1.0, 1.0, 1.0
    if operands.grad_y is not None:
        one_plus_scale = 1.0 + load_row(operands.scale, coord, column, WIDTH, ALIGNED)
    if operands.branch is not None:
        gate = load_row(operands.gate, coord, column, WIDTH, ALIGNED)
    if operands.weight is not None:
        weight = load_row(operands.weight, coord, column, WIDTH, ALIGNED)
    return one_plus_scale, gate, weight


@triton.jit
def _token_backward(
    operands: Operands,
    tables: tl.tuple,
    sums: tl.tuple,
    token: tl.tensor,
    coord: tl.tuple,
    column: tl.tensor,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Stores a token's gradients, and returns the tables' sums with its terms added.

    n is the normalized row, and g its gradient.
    """
    one_plus_scale, gate, weight = tables
    state = operands.state + token.to(tl.int64) * STATE_WIDTH
    grad = tl.zeros(column.shape, tl.float32)
    grad_shift, grad_scale, grad_gate, grad_weight = sums
    if operands.grad_y is not None:
        rstd = tl.load(state + 1)
        n = (load_row(operands.x, coord, column, WIDTH, ALIGNED) - tl.load(state)) * rstd
        g = load_row(operands.grad_y, coord, column, WIDTH, ALIGNED)
        grad_shift += g
        grad_scale += g * (n * weight)
        g *= one_plus_scale
        grad_weight += g * n
        g *= weight
        gn = tl.where(column < WIDTH, g * n, 0.0)
        # `tl.sum` turns each one-element sum into a scalar. Broadcasting it as a tensor can give
        # every thread a copy of the whole row, which takes minutes to compile.
        if CENTRED:
            row_sums = pairwise_sum(tl.join(tl.where(column < WIDTH, g, 0.0), gn)) + 0.0
            sum_g, sum_gn = tl.split(row_sums)
            g -= tl.sum(sum_g) * (1.0 / WIDTH)
        else:
            sum_gn = tl.reshape(pairwise_sum(tl.reshape(gn, (gn.shape[0], 1))) + 0.0, (1,))
        mean_gn = tl.sum(sum_gn) * (1.0 / WIDTH)
        grad = (g - n * mean_gn) * rstd + 0.0
    if operands.branch is not None:
        grad = rounded_like(grad, operands.grad_x) + tl.load(state + 3)
        if operands.grad_updated is not None:
            grad += load_row(operands.grad_updated, coord, column, WIDTH, ALIGNED)
            grad = rounded_like(grad, operands.grad_x)
        grad_gate += grad * load_row(operands.branch, coord, column, WIDTH, ALIGNED)
        store_row(operands.grad_branch, token, column, grad * gate, WIDTH, ALIGNED)
    elif operands.grad_gate_copy is not None:
        grad_gate += load_row(operands.grad_gate_copy, coord, column, WIDTH, ALIGNED)
    store_row(operands.grad_x, token, column, grad, WIDTH, ALIGNED)
    return grad_shift, grad_scale, grad_gate, grad_weight


@Kernel
def _token_gradients(
    operands: Operands,
    length: tl.int32,
    grads: tl.tuple,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: one program a token. It stores the gradients of x and the branch.

    It also stores `grads`: those of the tables that have a row for each token.
    """
    token, column = tl.program_id(0), tl.arange(0, PADDED)
    bank = tl.load(operands.state + token.to(tl.int64) * STATE_WIDTH + 2).to(tl.int32)
    coord = token_coord(token, length, bank)
    tables = _load_tables(operands, coord, column, WIDTH, ALIGNED)
    zeros = tl.zeros((PADDED,), tl.float32)
    sums = _token_backward(
        operands,
        tables,
        (zeros, zeros, zeros, zeros),
        token,
        coord,
        column,
        CENTRED,
        WIDTH,
        ALIGNED,
    )
    for table in tl.static_range(3):
        store_row(grads[table], token, column, sums[table], WIDTH, ALIGNED)


@Kernel
def _tile_gradients(
    operands: Operands,
    length: tl.int32,
    group_length: tl.int32,
    banks: tl.int32,
    tile: tl.int32,
    partials: tl.tuple,
    used: tl.tensor,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ALIGNED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Grid: one program a fold, that is, for each tile and bank.

    It takes the tile's tokens that use its bank in order, stores their gradients, and keeps the
    tables' partial sums in registers.
    """
    fold, column = tl.program_id(0), tl.arange(0, PADDED)
    first, count, bank = fold_range(fold, group_length, banks, tile)
    coord = token_coord(first, length, bank)
    tables = _load_tables(operands, coord, column, WIDTH, ALIGNED)
    zeros = tl.zeros((PADDED,), tl.float32)
    sums = (zeros, zeros, zeros, zeros)
    found = 0
    for start in range(0, count, 32):
        # A bit mask of this bank's tokens: a loop over them needs no branch, so it pipelines.
        at, base = tl.arange(0, 32), first + start
        fields = operands.state + (base + at).to(tl.int64) * STATE_WIDTH
        in_bank = tl.load(fields + 2, mask=start + at < count, other=-1.0) == bank
        pending, pending_count = tl.sum(in_bank.to(tl.int32) << at), tl.sum(in_bank.to(tl.int32))
        found += pending_count
        for _ in tl.range(pending_count, num_stages=STAGES):
            lowest = pending & -pending
            pending ^= lowest
            # The bit's position, read from its exponent as a float.
            exponent = lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
            token = base + (exponent - 127)
            at_token = token_coord(token, length, bank)
            sums = _token_backward(
                operands, tables, sums, token, at_token, column, CENTRED, WIDTH, ALIGNED
            )
    if used is not None:
        tl.store(used + fold, found > 0)
    if found > 0:
        for table in tl.static_range(4):
            total = tl.where(column < WIDTH, sums[table], 0.0)  # frees the padding's registers
            store_row(partials[table], fold, column, total, WIDTH, ALIGNED)
