"""The Triton backend."""

from samebits.logprob.triton.backward import score_backward
from samebits.logprob.triton.forward import score
from samebits.logprob.triton.shards import merge, summarize

__all__ = ["merge", "score", "score_backward", "summarize"]
