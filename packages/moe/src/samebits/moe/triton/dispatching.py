"""The three kernels of `dispatch`, which samebits/moe/sorting.py describes."""

import triton
import triton.language as tl

from samebits.core.layout import contiguous_like
from samebits.core.triton import (
    Kernel,
    RowsArgument,
    aligned_start,
    next_power_of_2,
    row_and_tile,
    row_start,
    whole_vectors,
)
from samebits.moe import sorting
from samebits.moe.calls import Dispatch, Dispatched
from samebits.moe.triton.rows import load_at, narrow_rows, wide_rows

_CHUNK = tl.constexpr(sorting.CHUNK)
_SCANNED = tl.constexpr(512)  # chunks at a time
_ROWS, _COLUMNS = tl.constexpr(8), tl.constexpr(1024)  # of a copy


def dispatch(call: Dispatch, out: Dispatched) -> None:
    count, width = call.experts.numel(), call.x.shape[-1]
    if count == 0:
        out.offsets.zero_()
        return
    below, shifts = sorting.sort_tables(call)
    buckets, chunks = shifts.shape
    places = contiguous_like(out.order)
    choices = {
        **narrow_rows(experts=call.experts),
        "k": call.experts.shape[-1],
        "count": count,
        "num_experts": call.num_experts,
        "places": places,
        "chunks": chunks,
    }
    bins = max(next_power_of_2(buckets + 1), 256)
    _sort_chunks((chunks,), **choices, below=below, BINS=bins)
    _scan_chunks((buckets,), below=below, shifts=shifts, offsets=out.offsets, chunks=chunks)
    tiles = triton.cdiv(width, _COLUMNS.value)
    _copy_rows(
        (triton.cdiv(count, _ROWS.value) * tiles,),
        **wide_rows(x=call.x),
        **choices,
        shifts=shifts,
        rows=out.rows,
        order=out.order,
        width=width,
        tiles=tiles,
    )


@Kernel
def _sort_chunks(
    experts: RowsArgument,
    places: tl.tensor,
    below: tl.tensor,
    k: tl.int32,
    count: tl.int32,
    num_experts: tl.int32,
    chunks: tl.int64,
    BINS: tl.constexpr,
) -> None:
    """Grid: chunks. Writes each choice's place in the sorted chunk, and a column of `below`."""
    chunk, index = tl.program_id(0), tl.arange(0, _CHUNK)
    choice = chunk * _CHUNK + index
    buckets = _buckets(experts, choice, k, count, num_experts)
    sources = tl.sort(buckets * _CHUNK + index) % _CHUNK + chunk * _CHUNK
    tl.store(places + sources, index, sources < count)
    sizes, bound = tl.histogram(buckets, BINS), tl.arange(0, BINS)
    tl.store(below + bound * chunks + chunk, tl.cumsum(sizes) - sizes, bound < num_experts + 2)


@Kernel
def _scan_chunks(below: tl.tensor, shifts: tl.tensor, offsets: tl.tensor, chunks: tl.int64) -> None:
    """Grid: buckets."""
    start, index = tl.program_id(0) * chunks, tl.arange(0, _SCANNED)
    row = 0
    for first in range(0, chunks, _SCANNED):
        row += tl.sum(tl.load(below + start + first + index, first + index < chunks, other=0))
    tl.store(offsets + tl.program_id(0), row)
    for first in range(0, chunks, _SCANNED):
        at, inside = start + first + index, first + index < chunks
        through = tl.load(below + chunks + at, inside, other=0)
        sizes = through - tl.load(below + at, inside, other=0)
        tl.store(shifts + at, row + tl.cumsum(sizes) - through, inside)
        row += tl.sum(sizes)


@Kernel
def _copy_rows(
    x: RowsArgument,
    experts: RowsArgument,
    places: tl.tensor,
    shifts: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    k: tl.int32,
    count: tl.int32,
    num_experts: tl.int32,
    chunks: tl.int64,
    width: tl.int32,
    tiles: tl.int32,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: blocks of choices x column tiles."""
    block, tile = row_and_tile(tiles)
    choice = block.to(tl.int32) * _ROWS + tl.arange(0, _ROWS)
    column = tile * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    present = choice < count
    inside = present[:, None] & (column < whole_vectors(width, rows, ALIGNED))
    values = tl.load(row_start(x, (choice // k).to(tl.int64), ALIGNED)[:, None] + column, inside)

    buckets = _buckets(experts, choice, k, count, num_experts)
    row = tl.load(places + choice, present, other=0)
    row += tl.load(shifts + buckets * chunks + choice // _CHUNK, present, other=0)
    dropped = buckets == num_experts
    tl.store(order + choice, tl.where(dropped, -1 - row, row), present & (tile == 0))
    targets = aligned_start(rows, row.to(tl.int64) * width, ALIGNED)[:, None] + column
    values = tl.where(dropped[:, None], tl.zeros_like(values), values)
    tl.store(targets, values, inside, cache_modifier=".cs")  # more rows than L2 holds


@triton.jit
def _buckets(
    experts: RowsArgument, choice: tl.tensor, k: tl.tensor, count: tl.tensor, num_experts: tl.tensor
) -> tl.tensor:
    """Choices past the last are in a bucket of their own."""
    ids = load_at(experts, choice // k, choice % k, choice < count)
    buckets = tl.where((ids >= 0) & (ids < num_experts), ids, num_experts).to(tl.int32)
    return tl.where(choice < count, buckets, num_experts + 1)
