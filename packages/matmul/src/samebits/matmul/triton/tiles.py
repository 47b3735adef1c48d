"""Chooses a product's tile. No choice changes a bit; tools/tune_matmul.py times the others."""

from functools import cache, lru_cache
from typing import NamedTuple

import torch

from samebits.core.cuda import multiprocessors

MOST_STAGES = 8


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


class Problem(NamedTuple):
    """`groups` results of `m` x `n`."""

    m: int
    n: int
    k: int | None  # None where it counts rows, which may be known on the device alone
    groups: int
    dtype: torch.dtype
    aligned: bool  # whether every operand, and the result, moves in 16-byte vectors
    device: int


# From small to large. Small tiles are bound by reading the weight, so they load far ahead.
TILES = (
    Tile(16, 16, 256, 2, 6),
    Tile(16, 32, 256, 4, 5),
    Tile(16, 64, 128, 4, 5),
    Tile(64, 32, 128, 4, 6),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 128, 64, 4, 8),
    Tile(128, 128, 64, 8, 6),
    Tile(128, 256, 64, 8, 4),
)
UNALIGNED_TILES = (Tile(16, 32, 64, 4, 4), Tile(64, 64, 64, 8, 4))  # an address for each element
FLOAT32_TILES = (Tile(16, 16, 32, 4, 4), Tile(64, 64, 16, 8, 3))


@lru_cache(maxsize=4096)
def choose_tile(problem: Problem) -> Tile:
    """The one with the fewest loads. A tie goes to the smaller."""
    tiles: tuple[Tile, ...] = TILES if problem.aligned else UNALIGNED_TILES
    if problem.dtype is torch.float32:
        tiles = FLOAT32_TILES
    return fitted(min(tiles, key=lambda tile: loads(tile, problem)), problem)


def loads(tile: Tile, problem: Problem) -> int:
    """The elements that the busiest SM loads for each k."""
    programs = problem.groups * -(-problem.m // tile.block_m) * -(-problem.n // tile.block_n)
    waves = -(-programs // multiprocessors(problem.device))
    return waves * (tile.block_m + tile.block_n)


def fitted(tile: Tile, problem: Problem) -> Tile:
    """Fits the steps of k to the problem, and the stages to the GPU's shared memory.

    Every tile must pad k to the same length, since adding zeros turns a sum of -0 into +0.
    """
    block_k = unit = 16 if problem.dtype is torch.float32 else 64
    units = 1 if problem.k is None else -(-problem.k // unit)
    while block_k < tile.block_k and units * unit % (2 * block_k) == 0:
        block_k *= 2
    stage_bytes = (tile.block_m + tile.block_n) * block_k * problem.dtype.itemsize
    wanted = tile.num_stages * tile.block_k // block_k
    stages = min(wanted, MOST_STAGES, _shared_memory(problem.device) // stage_bytes)
    return tile._replace(block_k=block_k, num_stages=stages)


@cache
def _shared_memory(device: int) -> int:
    """The bytes that a block may have. Without a GPU (index -1), an H100's."""
    if device < 0:
        return 227 * 1024
    properties = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_multiprocessor - 1024  # the driver keeps 1 KiB
