"""The Triton backend."""

from samebits.logprob.triton.backward import score_backward
from samebits.logprob.triton.forward import score

__all__ = ["score", "score_backward"]
