"""Two GEMM kernels: one sums over a row's elements, and one over rows.

With TMA, the two operands are tensor descriptors in place of pointers. Both ways load zeros past k.
"""

import triton
import triton.language as tl

from samebits.core.triton import Kernel, row_offsets, whole_vectors

GROUP_M = tl.constexpr(16)  # tiles of rows that run together, so that they stay in L2


@Kernel
def linear_kernel(
    x: tl.tensor,  # a RowsArgument, without TMA
    weight: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    weight_stride: tl.int64,
    expert_stride: tl.int64,
    experts: tl.int32,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr,
    ALIGNED: tl.constexpr,
    OUT_ALIGNED: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: one program a tile of `x @ weight.T + bias`. With offsets, some programs are spare."""
    tile, start, stop = tl.program_id(0), 0, m
    expert, weight_start, bias_start, bias_width = 0, 0, 0, n
    if offsets is not None:
        expert, tile, start, stop = _find_group(
            offsets, experts, m, tl.cdiv(n, BLOCK_N), BLOCK_E, BLOCK_M
        )
        if start == stop:
            return
        weight_start, bias_start = expert * expert_stride, expert.to(tl.int64) * n
        in_a_group = (expert >= 0) & (expert < experts)  # else the tile sums nothing
        k, bias_width = tl.where(in_a_group, k, 0), tl.where(in_a_group, n, 0)
    top, left = _tile_corner(tile, stop - start, n, BLOCK_M, BLOCK_N)
    top += start
    row, column = _tile_indices(top, left, BLOCK_M, BLOCK_N)

    if not TMA:
        x_rows = row_offsets(x, row.to(tl.int64))
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(_steps(k, offsets, BLOCK_K)):
        first_k = step * BLOCK_K
        if TMA:  # the next group's rows come too, and reach only sums that aren't stored
            a = x.load([top, first_k])
            if TRANSPOSED:
                b = weight.load([expert, first_k, left]).reshape(BLOCK_K, BLOCK_N)
            else:
                b = weight.load([expert, left, first_k]).reshape(BLOCK_N, BLOCK_K).T
        else:
            b_k, a_k = _tile_indices(first_k, first_k, BLOCK_K, BLOCK_K)
            a = _load(x.data, x_rows, row < stop, a_k, k, ALIGNED)
            if TRANSPOSED:
                b = _load(weight, weight_start + b_k * weight_stride, b_k < k, column, n, ALIGNED)
            else:
                starts = weight_start + column * weight_stride
                b = _load(weight, starts, column < n, b_k, k, ALIGNED)
        acc = tl.dot(a, b, acc, input_precision="ieee")

    if bias is not None:
        acc += tl.load(bias + bias_start + column, column < bias_width, 0.0).to(tl.float32)
    target, inside = _block(out, row.to(tl.int64) * n, row < stop, column, n, OUT_ALIGNED)
    tl.store(target, acc, inside)


@Kernel
def sum_over_rows_kernel(
    a: tl.tensor,
    b: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    a_stride: tl.int64,
    b_stride: tl.int64,
    m: tl.int32,
    n: tl.int32,
    rows: tl.int32,
    TMA: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: one program a tile of a group's `a.T @ b`, which is `[m, n]`. No `a` stands for ones.

    Steps count from the group's first row, so its place among the others changes no bit.
    """
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    group, start, count = tl.program_id(0) // tiles, 0, rows
    if offsets is not None:
        start = _clamped(tl.load(offsets + group), 0, rows)
        count = _clamped(tl.load(offsets + group + 1), start, rows) - start
    top, left = _tile_corner(tl.program_id(0) % tiles, m, n, BLOCK_M, BLOCK_N)
    row, column = _tile_indices(top, left, BLOCK_M, BLOCK_N)

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(_steps(count, offsets, BLOCK_K)):
        first_k = step * BLOCK_K
        if TMA:
            a_tile, b_tile = a.load([first_k, top]).T, b.load([first_k, left])
        else:
            b_k, a_k = _tile_indices(first_k, first_k, BLOCK_K, BLOCK_K)
            if a is None:
                a_tile = tl.full((BLOCK_M, BLOCK_K), 1.0, tl.float32).to(b.dtype.element_ty)
            else:
                a_tile = _load(a, (start + a_k) * a_stride, a_k < count, row, m, ALIGNED)
            b_tile = _load(b, (start + b_k) * b_stride, b_k < count, column, n, ALIGNED)
        acc = tl.dot(a_tile, b_tile, acc, input_precision="ieee")

    target, inside = _block(out, (group.to(tl.int64) * m + row) * n, row < m, column, n, ALIGNED)
    tl.store(target, acc, inside)


@triton.jit
def _find_group(
    offsets: tl.tensor,
    experts: tl.tensor,
    m: tl.tensor,
    tiles_n: tl.tensor,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """This program's expert, its tile there, and the group's rows; for a spare program, no rows.

    The rows before the first offset are expert -1's, and those after the last are expert E's.
    """
    expert = tl.arange(0, BLOCK_E) - 1
    starts = tl.load(offsets + expert, (expert >= 0) & (expert <= experts), 0)
    starts = tl.where(expert > experts, m, _clamped(starts, 0, m))
    stops = tl.load(offsets + expert + 1, expert < experts, 0)
    stops = tl.where(expert >= experts, m, _clamped(stops, starts, m))
    tiles = tl.cdiv(stops - starts, BLOCK_M) * tiles_n
    tile = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
    mine = (tile >= 0) & (tile < tiles)
    return (
        tl.sum(tl.where(mine, expert, 0)),
        tl.sum(tl.where(mine, tile, 0)),
        tl.sum(tl.where(mine, starts, 0)),
        tl.sum(tl.where(mine, stops, 0)),
    )


@triton.jit
def _steps(k: tl.tensor, offsets: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Only a group's sum can be empty. Unless ptxas sees that, it may serialise the wgmmas."""
    steps = tl.cdiv(k, BLOCK_K)
    if offsets is None:
        steps = tl.maximum(steps, 1)
    return steps


@triton.jit
def _clamped(offset: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(offset, low), high).to(tl.int32)


@triton.jit
def _tile_corner(
    tile: tl.tensor, m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """A tile's first row and column. Tiles are numbered down GROUP_M rows of them, then across."""
    per_group = GROUP_M * tl.cdiv(n, BLOCK_N)
    first, in_group = tile // per_group * GROUP_M, tile % per_group
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - first, GROUP_M)
    return (first + in_group % height) * BLOCK_M, in_group // height * BLOCK_N


@triton.jit
def _tile_indices(
    top: tl.tensor, left: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    return top + tl.arange(0, HEIGHT)[:, None], left + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _block(
    matrix: tl.tensor,
    row_starts: tl.tensor,
    in_rows: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """A block's addresses and mask. The stored rows may run along either of its axes.

    `row_starts` are int64, in elements.
    """
    starts = matrix + row_starts
    if ALIGNED:
        starts = tl.multiple_of(starts, (16, 16))
    return starts + column, in_rows & (column < whole_vectors(width, matrix, ALIGNED))


@triton.jit
def _load(
    matrix: tl.tensor,
    row_starts: tl.tensor,
    in_rows: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    source, inside = _block(matrix, row_starts, in_rows, column, width, ALIGNED)
    return tl.load(source, inside, 0.0)
