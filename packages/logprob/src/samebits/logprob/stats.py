"""What the `token_stats` functions return."""

from dataclasses import dataclass

from torch import Tensor

from samebits.logprob.calls import Scores


@dataclass(frozen=True)
class TokenStats:
    """Float32 and differentiable. `logprob` has the targets' shape; the rest, one value a row."""

    logprob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    sum_p_squared: Tensor


def stats_of(scores: Scores) -> TokenStats:
    logprob, entropy, logsumexp, sum_p_squared, _ = scores
    assert entropy is not None
    assert logsumexp is not None
    assert sum_p_squared is not None
    return TokenStats(logprob, entropy, logsumexp, sum_p_squared)
