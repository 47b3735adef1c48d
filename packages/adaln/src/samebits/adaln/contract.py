"""The constants of the arithmetic contract that README.md states."""

from samebits.core.dispatch import Operator

ADALN = Operator("adaln", contract=1)

MAX_ROWS = 2**20  # of a table with an index

MIN_TILE = 32
# Each bank has its own float32 sums in a tile, so tiles grow with the banks to keep scratch small.
TILE_PER_BANK = 16


def tile_size(banks: int) -> int:
    """The positions in a tile of `grad_order="tiled"`."""
    return max(MIN_TILE, TILE_PER_BANK * banks)
