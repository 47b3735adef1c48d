"""The constants of the arithmetic contract that README.md states."""

from samebits.core.dispatch import Operator

NORM = Operator("norm", contract=1)

# Enough running sums to keep a large GPU busy, and few enough to stay in its cache.
FOLD_ELEMENTS = 2**20
MIN_FOLDS = 128
MIN_PADDED = 32


def padded(width: int) -> int:
    """The first power of two from `width` on."""
    return 1 << (width - 1).bit_length()


def fold_count(width: int) -> int:
    """Row r adds its terms of the weight's and the bias's gradients to fold `r % fold_count`."""
    return max(MIN_FOLDS, FOLD_ELEMENTS // padded(max(width, MIN_PADDED)))
