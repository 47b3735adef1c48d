"""Each kernel's tiles, by GPU and by the head size rounded up to 64, 128 or 256."""

from functools import cache
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int  # that a program keeps
    step: int  # rows of the other side that it reads at a time
    warps: int
    stages: int
    resident: int = 1  # programs that share an SM's registers


class Tiles(NamedTuple):
    """Prefill and decode must have one step. The backward steps fix the gradients' bits."""

    prefill: Tile
    decode: Tile
    grad_q: Tile
    grad_kv: Tile


HOPPER = {
    64: Tiles(
        Tile(64, 64, 4, 3, 3), Tile(64, 64, 4, 3, 2), Tile(64, 64, 4, 3, 2), Tile(64, 64, 4, 3, 2)
    ),
    128: Tiles(
        Tile(128, 64, 8, 3), Tile(64, 64, 4, 3, 2), Tile(128, 64, 8, 3), Tile(128, 64, 8, 3)
    ),
    256: Tiles(Tile(128, 64, 8, 3), Tile(16, 64, 8, 3), Tile(128, 32, 8, 3), Tile(128, 32, 8, 3)),
}
# These fit the 99 KiB of shared memory that a block has on sm_86, sm_89 and sm_120.
OTHERS = {
    64: Tiles(Tile(64, 32, 4, 3), Tile(16, 32, 4, 4, 2), Tile(64, 32, 4, 3), Tile(64, 32, 4, 3)),
    128: Tiles(Tile(128, 32, 8, 3), Tile(16, 32, 4, 4, 2), Tile(128, 32, 8, 2), Tile(64, 16, 4, 3)),
    256: Tiles(Tile(64, 32, 4, 3), Tile(16, 32, 4, 3), Tile(64, 16, 4, 2), Tile(32, 16, 4, 3)),
}


def tiles_for(device: int, block_d: int) -> Tiles:
    return (HOPPER if capability(device) == 9 else OTHERS)[block_d]


@cache
def capability(device: int) -> int:
    """The major compute capability. Without a GPU (index -1), an H100's."""
    return 9 if device < 0 else torch.cuda.get_device_capability(device)[0]
