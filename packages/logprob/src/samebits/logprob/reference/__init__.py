"""The contract in PyTorch, for any device."""

from samebits.logprob.reference.backward import score_backward
from samebits.logprob.reference.forward import score

__all__ = ["score", "score_backward"]
