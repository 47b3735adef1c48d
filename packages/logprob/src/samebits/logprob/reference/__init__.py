"""The contract in PyTorch, for any device."""

from samebits.logprob.reference.backward import score_backward
from samebits.logprob.reference.forward import score
from samebits.logprob.reference.shards import merge, summarize

__all__ = ["merge", "score", "score_backward", "summarize"]
