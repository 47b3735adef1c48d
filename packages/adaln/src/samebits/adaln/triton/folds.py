"""The tables' gradients: sums over tokens, which the contract orders in two levels.

The tokens are cut into tiles. A fold (a sequential sum) adds the tokens of one tile that use one
bank, giving a row of partial sums. A second fold adds those over the tiles. Skipped terms are
loaded as +0, which changes no bit: a fold starts at +0, so it is never -0.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.adaln.plan import ONE_PASS_TILE, Plan
from samebits.adaln.triton.rows import (
    STATE_WIDTH,
    Operands,
    ViewArgument,
    row_start,
    token_coord,
    view_arguments,
)
from samebits.adaln.views import token_views
from samebits.core.availability import interpreting
from samebits.core.numerics.triton import add_in_order
from samebits.core.triton import Kernel, aligned_start, next_power_of_2

_SHIFT, _SCALE, _GATE, _WEIGHT = map(tl.constexpr, range(4))


class Config(NamedTuple):
    """The block of terms that a program loads at once, and its launch options."""

    terms: int
    columns: int
    warps: int
    stages: int


# Long folds are few, so they get their parallelism from narrow strips of columns.
LONG = Config(terms=128, columns=32, warps=4, stages=3)
SHORT = Config(terms=8, columns=512, warps=2, stages=1)


def config_for(config: Config, width: int) -> Config:
    """The interpreter pays for each operation, whatever its size, so it takes whole rows."""
    return config._replace(terms=4, columns=next_power_of_2(width)) if interpreting() else config


def fold_tokens(
    plan: Plan, operands: Operands, length: int, sums: list[Tensor | None], aligned: bool
) -> None:
    layout, tiling = plan.layout, plan.tiling
    config = LONG if tiling.tile > ONE_PASS_TILE else SHORT
    tokens, columns, warps, stages = config_for(config, layout.width)
    _fold_tokens(
        (tiling.folds * triton.cdiv(layout.width, columns), len(sums)),
        operands=operands,
        length=length,
        group_length=tiling.length,
        banks=tiling.banks,
        tile=tiling.tile,
        partials=tuple(sums),
        WIDTH=layout.width,
        ALIGNED=aligned,
        TOKENS=tokens,
        COLUMNS=columns,
        STAGES=stages,
        maxnreg=168,  # otherwise ptxas spills to stay at 96 registers
        num_warps=warps,
    )


def fold_tiles(plan: Plan, sums: list[Tensor | None], used: Tensor | None) -> None:
    tiling, width = plan.tiling, plan.layout.width
    first = next(grad for grad in plan.folded if grad is not None)
    terms, columns, warps, _ = config_for(LONG, width)
    _fold_tiles(
        (tiling.groups * tiling.banks * triton.cdiv(width, columns), len(sums)),
        partials=tuple(sums),
        used=used,
        grad_gate=view_arguments(token_views(plan.grad_gate_by_group))[0],
        grads=tuple(plan.folded),
        stride=first.stride(0) if first.ndim == 2 else width,
        groups=tiling.groups,
        banks=tiling.banks,
        tiles=tiling.tiles,
        WIDTH=width,
        TERMS=terms,
        COLUMNS=columns,
        num_warps=warps,
    )


@triton.jit
def fold_range(fold: tl.tensor, length: tl.tensor, banks: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """(first, count, bank): of `count` tokens from `first` on, the fold adds those of `bank`."""
    tile_index, tiles = fold // banks, (length - 1) // tile + 1
    position = tile_index % tiles * tile
    return (
        tile_index // tiles * length + position,
        tl.minimum(tile, length - position),
        fold % banks,
    )


@triton.jit
def _load_block(
    view: ViewArgument, coord: tl.tuple, column: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    starts = row_start(view, coord, ALIGNED)
    return tl.load(starts[:, None] + column, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _terms(
    operands: Operands,
    token: tl.tensor,
    coord: tl.tuple,
    valid: tl.tensor,
    column: tl.tensor,
    TABLE: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """`[tokens, columns]` of one table's terms, with zeros for tokens that aren't `valid`."""
    mask = valid[:, None] & (column < WIDTH)
    if TABLE != _GATE:
        terms = _load_block(operands.grad_y, coord, column, mask, ALIGNED)
    elif operands.branch is None:
        terms = _load_block(operands.grad_gate_copy, coord, column, mask, ALIGNED)
    else:
        starts = aligned_start(operands.grad_x, token * WIDTH, ALIGNED)
        terms = tl.load(starts[:, None] + column, mask=mask, other=0.0).to(tl.float32)
        terms *= _load_block(operands.branch, coord, column, mask, ALIGNED)
    if TABLE != _SHIFT and TABLE != _GATE:
        state = operands.state + token * STATE_WIDTH
        mean, rstd = (
            tl.load(state, mask=valid, other=0.0),
            tl.load(state + 1, mask=valid, other=0.0),
        )
        n = (_load_block(operands.x, coord, column, mask, ALIGNED) - mean[:, None]) * rstd[:, None]
        if TABLE == _WEIGHT:
            terms *= 1.0 + _load_block(operands.scale, coord, column, mask, ALIGNED)
        elif operands.weight is not None:
            n *= _load_block(operands.weight, coord, column, mask, ALIGNED)
        terms *= n
    return terms


@Kernel
def _fold_tokens(
    operands: Operands,
    length: tl.int32,
    group_length: tl.int32,
    banks: tl.int32,
    tile: tl.int32,
    partials: tl.tuple,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Grid: (folds x strips, tables). A program sums a strip of columns over a fold's tokens."""
    strips = tl.cdiv(WIDTH, COLUMNS)
    fold = tl.program_id(0) // strips
    column = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)
    first, count, bank = fold_range(fold, group_length, banks, tile)
    for table in tl.static_range(4):
        if partials[table] is not None:  # noqa: SIM102 (resolved at compile time)
            if tl.program_id(1) == table:
                total = tl.zeros((COLUMNS,), tl.float32)
                for start in tl.range(0, count, TOKENS, num_stages=STAGES):
                    at = start + tl.arange(0, TOKENS)
                    token = (first + at).to(tl.int64)
                    coord = token_coord(first + at, length, bank)
                    fields = operands.state + token * STATE_WIDTH
                    in_bank = tl.load(fields + 2, mask=at < count, other=-1.0) == bank
                    terms = _terms(operands, token, coord, in_bank, column, table, WIDTH, ALIGNED)
                    total = add_in_order(total, tl.trans(terms))
                target = partials[table] + fold.to(tl.int64) * WIDTH + column
                tl.store(target, total, mask=column < WIDTH)


@Kernel
def _fold_tiles(
    partials: tl.tuple,
    used: tl.tensor,
    grad_gate: ViewArgument,
    grads: tl.tuple,
    stride: tl.int64,
    groups: tl.int32,
    banks: tl.int32,
    tiles: tl.int32,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: (table rows x strips, tables). A program sums a strip of partial sums over the tiles.

    The weight has one row, which sums every fold. `grad_gate` is the upstream gradient of a gate
    that forward copied once a sample, and is added last.
    """
    strips = tl.cdiv(WIDTH, COLUMNS)
    row = (tl.program_id(0) // strips).to(tl.int64)
    column = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)
    in_row = column < WIDTH
    first = row % groups * tiles * banks + row // groups
    for table in tl.static_range(4):
        if grads[table] is not None:  # noqa: SIM102 (resolved at compile time)
            if (tl.program_id(1) == table) & ((row == 0) | (table != _WEIGHT)):
                total = tl.zeros((COLUMNS,), tl.float32)
                if partials[table] is not None:
                    count = groups * tiles * banks if table == _WEIGHT else tiles
                    for start in range(0, count, TERMS):
                        at = start + tl.arange(0, TERMS)
                        fold = first + at * (1 if table == _WEIGHT else banks)
                        valid = at < count
                        if used is not None:
                            valid &= tl.load(used + fold, mask=valid, other=0)
                        starts = aligned_start(partials[table], fold * WIDTH, WIDTH % 4 == 0)
                        mask = valid[:, None] & in_row
                        terms = tl.load(starts[:, None] + column, mask=mask, other=0.0)
                        total = add_in_order(total, tl.trans(terms))
                if table == _GATE and grad_gate is not None:
                    grad_copy = tl.load(
                        row_start(grad_gate, (row, 0, 0), False) + column, mask=in_row
                    )
                    total += grad_copy.to(tl.float32)
                tl.store(grads[table] + row * stride + column, total, mask=in_row)
