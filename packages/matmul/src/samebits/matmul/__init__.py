"""Matrix products whose rows have the same bits in every batch."""

from samebits.matmul.ops import grouped_linear, linear

__all__ = ["grouped_linear", "linear"]
