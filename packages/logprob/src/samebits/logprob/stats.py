"""What the `token_stats` functions return."""

from dataclasses import dataclass

from torch import Tensor

from samebits.logprob.calls import Scores


@dataclass(frozen=True)
class TokenStats:
    """The targets' log-probs and statistics of each row's softmax, as `token_stats` returns them.

    All are float32 and differentiable, and are taken after the soft cap and the temperature.

    Attributes:
        logprob: in the targets' shape.
        entropy: one value for each row, in nats.
        logsumexp: of each row's logits.
        sum_p_squared: the sum of each row's squared probabilities.
    """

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
