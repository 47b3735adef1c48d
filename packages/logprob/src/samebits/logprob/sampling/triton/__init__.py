"""The Triton backend."""

from samebits.logprob.sampling.triton.kernels import draw

__all__ = ["draw"]
