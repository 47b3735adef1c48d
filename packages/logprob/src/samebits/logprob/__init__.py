"""Token log-probabilities with the same bits on every backend and in every batch."""

from samebits.logprob.linear.ops import linear_logprob, linear_token_stats, project
from samebits.logprob.ops import log_softmax, logprob_and_entropy, selected_logprob, token_stats
from samebits.logprob.sampling.ops import Sample, sample
from samebits.logprob.shards.partial import PartialStats, partial_stats
from samebits.logprob.stats import TokenStats

__all__ = [
    "PartialStats",
    "Sample",
    "TokenStats",
    "linear_logprob",
    "linear_token_stats",
    "log_softmax",
    "logprob_and_entropy",
    "partial_stats",
    "project",
    "sample",
    "selected_logprob",
    "token_stats",
]
