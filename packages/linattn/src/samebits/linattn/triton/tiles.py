"""Loads and stores of tiles: from strided token tensors, and from the dense blocks that hold one
matrix for each chunk and head."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.layout import VECTOR_BYTES, starts_rows_on_vectors
from samebits.core.triton import aligned_start, disguised, next_power_of_2, undisguised
from samebits.linattn import contract

CHUNK = tl.constexpr(contract.CHUNK)
# The width of a product's operands. ptxas 12.8 can miscompile a kernel that mixes in narrower ones.
COLUMNS = tl.constexpr(64)


class View(NamedTuple):
    """A `[B, T, heads]` or `[B, T, heads, width]` tensor as one kernel argument."""

    data: Any
    batch_stride: Any
    token_stride: Any
    head_stride: Any


class Chunk(NamedTuple):
    """Rows below `cached` are in the cache's slot. The others, up to `count`, are the call's tokens
    `token + row`."""

    batch: Any
    token: Any
    cached: Any
    count: Any
    slot: Any


def view(tensor: Tensor | None) -> View | None:
    """Copies unless the tensor is as aligned as a dense one, so that one binary serves both."""
    if tensor is None:
        return None
    # Offsets within a chunk are 32-bit, which spares registers.
    fits = tensor.data_ptr() % VECTOR_BYTES == 0 and tensor.stride(1) < 2**31 // contract.CHUNK
    if fits and tensor.ndim == 4 and not tensor.is_contiguous():
        in_vectors = tensor.shape[3] * tensor.itemsize % VECTOR_BYTES == 0
        fits = starts_rows_on_vectors(tensor) if in_vectors else tensor.stride(3) == 1
    if not fits:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return pool_view(tensor)


def pool_view(pool: Tensor) -> View:
    """Never copies: kernels write to a cache's pools, whose slots are dense and aligned."""
    return View(pool, *map(disguised, pool.stride()[:3]))


def block_for(width: int, most: int = 256) -> int:
    """A power of two that tensor cores take."""
    return min(most, max(COLUMNS.value, next_power_of_2(width)))


@triton.jit
def _stride(field: tl.tensor, like: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    stride = undisguised(field)
    VECTOR: tl.constexpr = 128 // like.dtype.element_ty.primitive_bitwidth
    if WIDTH % VECTOR == 0:
        stride = stride // VECTOR * VECTOR
    return stride


@triton.jit
def address(
    x: View, batch: tl.tensor, token: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    start = x.data + batch * _stride(x.batch_stride, x.data, WIDTH)
    start += head * _stride(x.head_stride, x.data, WIDTH)
    return start + token * _stride(x.token_stride, x.data, WIDTH)


@triton.jit
def _new_rows(
    x: View, chunk: Chunk, head: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    first = address(x, chunk.batch, chunk.token, head, WIDTH)
    rows = first + row * _stride(x.token_stride, x.data, WIDTH).to(tl.int32)
    return rows, (row >= chunk.cached) & (row < chunk.count)


@triton.jit
def load_rows(
    x: View, cached: View, chunk: Chunk, head: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`[CHUNK, columns]`, with zeros wherever the chunk has nothing."""
    row, column = tl.arange(0, CHUNK)[:, None], column[None, :]
    rows, new = _new_rows(x, chunk, head, row, WIDTH)
    tile = tl.load(rows + column, mask=new & (column < WIDTH), other=0.0)
    if cached is not None:
        rows, old = address(cached, chunk.slot, row, head, WIDTH), row < chunk.cached
        kept = tl.load(rows + column, mask=old & (column < WIDTH), other=0.0)
        tile = tl.where(old, kept, tile.to(kept.dtype))
    return tile


@triton.jit
def load_scalars(x: View, cached: View, chunk: Chunk, head: tl.tensor) -> tl.tensor:
    """`[CHUNK]` in float32, of a tensor with one value a head."""
    row = tl.arange(0, CHUNK)
    rows, new = _new_rows(x, chunk, head, row, 1)
    values = tl.load(rows, mask=new, other=0.0).to(tl.float32)
    if cached is not None:
        old = row < chunk.cached
        values = tl.where(old, tl.load(address(cached, chunk.slot, row, head, 1), mask=old), values)
    return values


@triton.jit
def load_factors(
    x: View,
    cached: View,
    chunk: Chunk,
    head: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
) -> tl.tensor:
    """GDN-2's b or w as `[CHUNK, columns]`, or else beta as `[CHUNK, 1]`. In float32."""
    if PER_CHANNEL:
        factors = load_rows(x, cached, chunk, head, column, WIDTH).to(tl.float32)
    else:
        factors = load_scalars(x, cached, chunk, head)[:, None]
    return factors


@triton.jit
def store_rows(
    x: View, chunk: Chunk, head: tl.tensor, column: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr
) -> None:
    rows, new = _new_rows(x, chunk, head, tl.arange(0, CHUNK)[:, None], WIDTH)
    tl.store(rows + column[None, :], tile, mask=new & (column[None, :] < WIDTH))


@triton.jit
def store_scalars(
    x: View, chunk: Chunk, head: tl.tensor, part: tl.tensor, values: tl.tensor
) -> None:
    rows, new = _new_rows(x, chunk, head, tl.arange(0, CHUNK), 1)
    tl.store(rows + part, values, mask=new)


@triton.jit
def _block(
    blocks: tl.tensor,
    index: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    start = aligned_start(blocks, index * (ROWS * WIDTH), WIDTH % 8 == 0)
    row, column = row[:, None], column[None, :]
    return start + (row * WIDTH + column), (row < ROWS) & (column < WIDTH)


@triton.jit
def load_block(
    blocks: tl.tensor,
    index: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Part of matrix `index` of a dense, aligned `[..., ROWS, WIDTH]`."""
    pointers, inside = _block(blocks, index, row, column, ROWS, WIDTH)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_block(
    blocks: tl.tensor,
    index: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pointers, inside = _block(blocks, index, row, column, ROWS, WIDTH)
    tl.store(pointers, tile, mask=inside)
