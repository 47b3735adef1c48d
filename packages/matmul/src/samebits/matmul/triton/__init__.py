"""The Triton backend. A program sums all of k for its tile, so the tile changes no bit."""

from samebits.matmul.triton.launch import linear, linear_backward, unsupported

__all__ = ["linear", "linear_backward", "unsupported"]
