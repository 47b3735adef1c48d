"""Token log-probabilities with the same bits on every backend and in every batch."""

from samebits.logprob.ops import TokenStats, log_softmax, selected_logprob, token_stats

__all__ = ["TokenStats", "log_softmax", "selected_logprob", "token_stats"]
