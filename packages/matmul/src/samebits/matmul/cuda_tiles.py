"""Chooses a CUDA product's tile. No choice changes a bit; tools/tune_matmul_cuda.py times all."""

from collections.abc import Iterator
from functools import lru_cache
from math import hypot
from typing import Literal, NamedTuple

# Which dimension is contiguous in A, and in B.
Layout = Literal["k,k", "k,mn", "mn,mn"]

# The tiles that csrc/gemm.cuh compiles: for each height, its widths.
WIDTHS: dict[Layout, dict[int, tuple[int, ...]]] = {
    "k,k": {
        16: (32, 48, 64, 96, 128, 192),
        32: (32, 48, 64),
        64: (32, 48, 64, 96, 128, 192, 256),
        128: (96, 112, 128, 160, 192, 224, 256),
        192: (96, 128, 192),
    },
    "k,mn": {16: (64, 128), 64: (64, 128), 128: (128, 192, 256), 192: (128, 192)},
    "mn,mn": {64: (64, 128), 128: (128, 192, 256)},
}
_USUAL_BAND, _TALLEST_BAND = 8, 12  # the taller one spares a thin last band

# Fitted to an H100's timings: bytes a cycle, and cycles.
_SHARED_MEMORY_RATE, _DRAM_RATE = 184, 1700
_SHORTEST_BLOCK, _TILE_START, _STORE_PER_COLUMN, _CLUSTER_START = 110, 150, 3.2, 1750
_L2_ROW_OF_A, _L2_ROW_OF_B = 0.0085, 0.0040  # for each SM that is loading
_ROW_INTO_SM = 0.37
_BLOCK_K, _WGMMA_M, _LINE_BYTES = 64, 64, 128


class Tile(NamedTuple):
    block_m: int
    block_n: int
    cluster_size: int = 1  # CTAs above each other, which share B


class Problem(NamedTuple):
    """`groups` results of `m` x `n`, each with a B of its own."""

    m: int
    n: int
    k: int
    groups: int
    ragged: bool  # whether m is only the groups' mean
    multiprocessors: int


def tiles(layout: Layout) -> Iterator[Tile]:
    """All that the kernel is tested and timed with."""
    for block_m, widths in WIDTHS[layout].items():
        yield from (Tile(block_m, block_n, size) for block_n in widths for size in (1, 2))


@lru_cache(maxsize=4096)
def choose_tile(problem: Problem, layout: Layout) -> Tile:
    # Only tall tiles gain from a cluster. In groups, it doubles the rows wasted at each one's end.
    candidates = (
        tile
        for tile in tiles(layout)
        if tile.cluster_size == 1 or (tile.block_m > _WGMMA_M and not problem.ragged)
    )
    return min(candidates, key=lambda tile: cycles(problem, tile))


def choose_strided_tile(problem: Problem, float32: bool) -> Tile:
    """float32 has a small tile too, for when the large one would leave most SMs idle."""
    large = Tile(64, 64)
    few = problem.m <= 16 or 4 * cluster_tiles(problem, large) < problem.multiprocessors
    return Tile(16, 16) if float32 and few else large


def cluster_tiles(problem: Problem, tile: Tile) -> int:
    """How many tiles of a whole cluster there are; for ragged groups, on average."""
    height = tile.block_m * tile.cluster_size
    across = problem.groups * -(-problem.n // tile.block_n)
    if problem.ragged and problem.m > 1:  # a group's last tile is half empty
        return round(across * max(1, problem.m / height + 0.5))
    return across * -(-problem.m // height)


def cycles(problem: Problem, tile: Tile) -> float:
    """Estimates the time: the busiest SM's waves of tiles, or reading the operands once."""
    m, n, k, groups, ragged, multiprocessors = problem
    block_m, block_n, cluster_size = tile
    ctas = cluster_tiles(problem, tile) * cluster_size
    waves, consumers = -(-ctas // multiprocessors), -(-block_m // _WGMMA_M)
    shared_bytes = (block_m + block_n + consumers * (_WGMMA_M + block_n)) * _LINE_BYTES
    wgmmas = max(_SHORTEST_BLOCK, 2 * consumers * block_n, shared_bytes / _SHARED_MEMORY_RATE)
    rows = min(block_m, m * groups if ragged else m)
    from_l2 = _L2_ROW_OF_A * rows + _L2_ROW_OF_B * block_n / cluster_size
    loads = min(ctas, multiprocessors) * from_l2 + _ROW_INTO_SM * (rows + block_n)

    # Limits that are close slow each other, so norms stand in for the maxima.
    one_tile = -(-k // _BLOCK_K) * hypot(wgmmas, loads) + _TILE_START + _STORE_PER_COLUMN * block_n
    computing = waves * one_tile + _CLUSTER_START * (cluster_size > 1)
    streaming = 2 * groups * (m + n) * k / _DRAM_RATE
    return float((computing**4 + streaming**4) ** 0.25)


def band_height(problem: Problem, tile: Tile) -> int:
    """The rows of clusters that run together, so that their part of A stays in L2."""
    rows = -(-problem.m // (tile.block_m * tile.cluster_size))
    return _TALLEST_BAND if rows <= _TALLEST_BAND else _USUAL_BAND
