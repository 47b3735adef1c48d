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
        16: (16, 32, 48, 64, 96, 128, 192),
        32: (16, 32, 48, 64),
        64: (32, 48, 64, 96, 128, 192),
        128: (96, 128, 160, 192, 224, 256),
    },
    "k,mn": {16: (64, 128), 64: (64, 128), 128: (128, 192, 256)},
    "mn,mn": {64: (64, 128), 128: (128, 192, 256)},
}
CLUSTERS = ((1, 1), (2, 1), (1, 2))
BAND_ROWS = 2048  # of A, which stay in L2 while the tiles beside them run

# Fitted to an H100's timings: bytes a cycle, and cycles.
_SHARED_MEMORY_RATE, _DRAM_RATE = 160, 1700
_SHORTEST_BLOCK, _TILE_START, _STORE_PER_COLUMN = 105, 70, 8
_ROW_PAST_THE_END = 5.5  # TMA fills in zeros more slowly than it loads
_L2_ROW_OF_A, _L2_ROW_OF_B = 0.016, 0.0042  # for each SM that is loading
_NARROWEST = 32  # a narrower tile's block takes as long, and more CTAs read A
_WAVES_FOR_A_CLUSTER = 3
_BLOCK_K, _WGMMA_M, _LINE_BYTES = 64, 64, 128


class Tile(NamedTuple):
    block_m: int
    block_n: int
    cluster_m: int = 1  # CTAs that share B
    cluster_n: int = 1  # CTAs that share A

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n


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
    for cluster in CLUSTERS:
        for block_m, widths in WIDTHS[layout].items():
            yield from (Tile(block_m, block_n, *cluster) for block_n in widths)


@lru_cache(maxsize=4096)
def choose_tile(problem: Problem, layout: Layout) -> Tile:
    candidates = (
        _clustered(problem, Tile(block_m, block_n))
        for block_m, widths in WIDTHS[layout].items()
        for block_n in widths
        if block_n >= _NARROWEST
    )
    return min(candidates, key=lambda tile: cycles(problem, tile))


def choose_strided_tile(problem: Problem, float32: bool) -> Tile:
    """float32 has a small tile too, for when the large one would leave most SMs idle."""
    large = Tile(64, 64)
    few = problem.m <= 16 or 4 * cluster_tiles(problem, large) < problem.multiprocessors
    return Tile(16, 16) if float32 and few else large


def cluster_tiles(problem: Problem, tile: Tile) -> int:
    """How many tiles of a whole cluster there are; for ragged groups, on average."""
    height, width = tile.block_m * tile.cluster_m, tile.block_n * tile.cluster_n
    across = problem.groups * -(-problem.n // width)
    if problem.ragged and problem.m > 1:  # a group's last tile is half empty
        return round(across * max(1, problem.m / height + 0.5))
    return across * -(-problem.m // height)


def cycles(problem: Problem, tile: Tile) -> float:
    """Estimates the time: the busiest SM's waves of tiles, or reading the operands once."""
    m, n, k, groups, ragged, multiprocessors = problem
    block_m, block_n, cluster_m, cluster_n = tile
    ctas = cluster_tiles(problem, tile) * cluster_m * cluster_n
    waves, consumers = -(-ctas // multiprocessors), -(-block_m // _WGMMA_M)
    shared_bytes = (block_m + block_n + consumers * (_WGMMA_M + block_n)) * _LINE_BYTES
    wgmmas = max(_SHORTEST_BLOCK, 2 * consumers * block_n, shared_bytes / _SHARED_MEMORY_RATE)
    loads = _L2_ROW_OF_A * block_m / cluster_n + _L2_ROW_OF_B * block_n / cluster_m

    rows = m * groups if ragged else m
    waves_past_the_end = -(-waves // -(-rows // block_m))  # a column's last tile overhangs A
    zeros = _ROW_PAST_THE_END * (-rows % block_m) * waves_past_the_end / waves

    # Limits that are close slow each other, so norms stand in for the maxima.
    block = hypot(wgmmas, min(ctas, multiprocessors) * loads, zeros)
    computing = waves * (-(-k // _BLOCK_K) * block + _TILE_START + _STORE_PER_COLUMN * block_n)
    streaming = 2 * groups * (m + n) * k / _DRAM_RATE
    return float((computing**4 + streaming**4) ** 0.25)


def _clustered(problem: Problem, tile: Tile) -> Tile:
    """Pairs of CTAs wait for each other, so sharing B pays only over several waves."""
    if problem.ragged or tile.block_m <= _WGMMA_M:
        return tile
    pair = Tile(tile.block_m, tile.block_n, cluster_m=2)
    waves = -(-cluster_tiles(problem, tile) // problem.multiprocessors)
    adds_a_wave = 2 * cluster_tiles(problem, pair) > waves * problem.multiprocessors
    return tile if waves < _WAVES_FOR_A_CLUSTER or adds_a_wave else pair
