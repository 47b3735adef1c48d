"""Sums down the columns, in order: of the tokens' terms, and then of the tiles' sums."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.adaln.plan import ONE_PASS_TILE, Plan
from samebits.adaln.triton.rows import (
    STATE_WIDTH,
    Operands,
    ViewArgument,
    arguments_of,
    place_of,
    row_start,
)
from samebits.adaln.views import token_views
from samebits.core.availability import interpreting
from samebits.core.numerics.triton import add_in_order
from samebits.core.triton import Kernel, aligned_start, next_power_of_2

_SHIFT, _SCALE, _GATE, _WEIGHT = map(tl.constexpr, range(4))


class Block(NamedTuple):
    """What a program loads at a time. No bit depends on it."""

    terms: int
    columns: int
    warps: int
    stages: int


# A long fold gets its parallelism from narrow strips, with many terms in flight.
LONG = Block(terms=128, columns=32, warps=4, stages=3)
SHORT = Block(terms=8, columns=512, warps=2, stages=1)


def block_for(usual: Block, width: int) -> Block:
    """The interpreter pays for each operation, whatever its size, so it takes whole rows."""
    return usual._replace(terms=4, columns=next_power_of_2(width)) if interpreting() else usual


def fold_tokens(
    plan: Plan, operands: Operands, length: int, sums: list[Tensor | None], aligned: bool
) -> None:
    layout, tiling = plan.layout, plan.tiling
    usual = LONG if tiling.tile > ONE_PASS_TILE else SHORT
    tokens, columns, warps, stages = block_for(usual, layout.width)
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
        maxnreg=168,  # left alone, the assembler spills to stay at 96
        num_warps=warps,
    )


def fold_tiles(plan: Plan, sums: list[Tensor | None], used: Tensor | None) -> None:
    tiling, width = plan.tiling, plan.layout.width
    first = next(grad for grad in plan.folded if grad is not None)
    terms, columns, warps, _ = block_for(LONG, width)
    _fold_tiles(
        (tiling.groups * tiling.banks * triton.cdiv(width, columns), len(sums)),
        partials=tuple(sums),
        used=used,
        grad_gate=arguments_of(token_views(plan.grad_gate_by_group))[0],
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
def tokens_of_fold(
    fold: tl.tensor, length: tl.tensor, banks: tl.tensor, tile: tl.tensor
) -> tl.tuple:
    """The first token and the number of tokens that a fold looks through, and its bank."""
    number, tiles = fold // banks, (length - 1) // tile + 1
    position = number % tiles * tile
    return number // tiles * length + position, tl.minimum(tile, length - position), fold % banks


@triton.jit
def _load_block(
    view: ViewArgument, place: tl.tuple, column: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    starts = row_start(view, place, ALIGNED)
    return tl.load(starts[:, None] + column, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _terms(
    operands: Operands,
    token: tl.tensor,
    place: tl.tuple,
    live: tl.tensor,
    column: tl.tensor,
    TABLE: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """`[tokens, columns]` of one table's terms, with zeros for tokens that aren't `live`."""
    mask = live[:, None] & (column < WIDTH)
    if TABLE != _GATE:
        terms = _load_block(operands.grad_y, place, column, mask, ALIGNED)
    elif operands.branch is None:
        terms = _load_block(operands.grad_gate_copy, place, column, mask, ALIGNED)
    else:
        starts = aligned_start(operands.grad_x, token * WIDTH, ALIGNED)
        terms = tl.load(starts[:, None] + column, mask=mask, other=0.0).to(tl.float32)
        terms *= _load_block(operands.branch, place, column, mask, ALIGNED)
    if TABLE != _SHIFT and TABLE != _GATE:
        state = operands.state + token * STATE_WIDTH
        mean, rstd = tl.load(state, mask=live, other=0.0), tl.load(state + 1, mask=live, other=0.0)
        n = (_load_block(operands.x, place, column, mask, ALIGNED) - mean[:, None]) * rstd[:, None]
        if TABLE == _WEIGHT:
            terms *= 1.0 + _load_block(operands.scale, place, column, mask, ALIGNED)
        elif operands.weight is not None:
            n *= _load_block(operands.weight, place, column, mask, ALIGNED)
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
    """Grid: (folds x strips, tables). A program adds one strip of columns."""
    strips = tl.cdiv(WIDTH, COLUMNS)
    fold = tl.program_id(0) // strips
    column = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)
    first, count, bank = tokens_of_fold(fold, group_length, banks, tile)
    for table in tl.static_range(4):
        if partials[table] is not None:  # noqa: SIM102 (the outer test is the compiler's)
            if tl.program_id(1) == table:
                total = tl.zeros((COLUMNS,), tl.float32)
                for start in tl.range(0, count, TOKENS, num_stages=STAGES):
                    at = start + tl.arange(0, TOKENS)
                    token = (first + at).to(tl.int64)
                    place = place_of(first + at, length, bank)
                    fields = operands.state + token * STATE_WIDTH
                    mine = tl.load(fields + 2, mask=at < count, other=-1.0) == bank
                    terms = _terms(operands, token, place, mine, column, table, WIDTH, ALIGNED)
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
    """Grid: (table rows x strips, tables). `grad_gate` is for a gate copied once for each group."""
    strips = tl.cdiv(WIDTH, COLUMNS)
    row = (tl.program_id(0) // strips).to(tl.int64)
    column = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    first = row % groups * tiles * banks + row // groups
    for table in tl.static_range(4):
        if grads[table] is not None:  # noqa: SIM102 (the outer test is the compiler's)
            if (tl.program_id(1) == table) & ((row == 0) | (table != _WEIGHT)):
                total = tl.zeros((COLUMNS,), tl.float32)
                if partials[table] is not None:
                    count = groups * tiles * banks if table == _WEIGHT else tiles
                    for start in range(0, count, TERMS):
                        at = start + tl.arange(0, TERMS)
                        fold = first + at * (1 if table == _WEIGHT else banks)
                        live = at < count
                        if used is not None:
                            live &= tl.load(used + fold, mask=live, other=0)
                        starts = aligned_start(partials[table], fold * WIDTH, WIDTH % 4 == 0)
                        mask = live[:, None] & inside
                        terms = tl.load(starts[:, None] + column, mask=mask, other=0.0)
                        total = add_in_order(total, tl.trans(terms))
                if table == _GATE and grad_gate is not None:
                    upstream = tl.load(
                        row_start(grad_gate, (row, 0, 0), False) + column, mask=inside
                    )
                    total += upstream.to(tl.float32)
                tl.store(grads[table] + row * stride + column, total, mask=inside)
