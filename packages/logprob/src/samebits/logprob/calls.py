"""What every backend implements: `score` and `score_backward`, and for vocabulary shards
`summarize` and `merge`. Each takes `(call, out)`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import contiguous_like
from samebits.logprob import message

# A row's state is all that backward needs: its largest logit, the log of the sum relative to that
# logit, 1 / temperature (0 for a skipped row, NaN for a bad one), its entropy and its sum of p^2.
STATE_WIDTH = 5


class Score(NamedTuple):
    """Tensors other than the logits are contiguous, and the per-row ones have shape `[...]`."""

    logits: Tensor
    targets: Tensor | None  # int32 or int64, `[...]` or `[..., K]`; None asks for whole rows
    mask: Tensor | None
    temperatures: Tensor | None  # float32; replaces `temperature`
    temperature: float
    softcap: float | None
    vocab_size: int  # for a shard, that of the whole vocabulary, or 0 if it wasn't given
    ignore_index: int
    with_stats: bool
    keep_state: bool  # an allocation is a tenth of a small call
    validate: bool
    inplace_backward: bool
    vocab_offset: int | None = None  # the first id of a shard
    messages: Tensor | None = None  # `[shards, ..., words]`, for `merge`


class Scores(NamedTuple):
    logprob: Tensor
    entropy: Tensor | None
    logsumexp: Tensor | None
    sum_p_squared: Tensor | None
    state: Tensor | None


class ScoreGrad(NamedTuple):
    """The upstream gradients are contiguous, except that of whole rows."""

    logits: Tensor
    targets: Tensor | None
    state: Tensor
    grad_logprob: Tensor | None
    grad_entropy: Tensor | None
    grad_logsumexp: Tensor | None
    grad_sum_p_squared: Tensor | None
    softcap: float | None
    vocab_size: int
    ignore_index: int
    overwrite: bool


class LogitsGrad(NamedTuple):
    logits: Tensor


class Message(NamedTuple):
    message: Tensor


def shard_span(call: Score) -> message.Span:
    """The ids that a shard holds, without the padding."""
    start = call.vocab_offset or 0
    stop = start + call.logits.shape[-1]
    if call.vocab_size:
        start, stop = min(start, call.vocab_size), min(stop, call.vocab_size)
    return message.Span(start, stop)


def targets_per_row(call: Score | ScoreGrad) -> int:
    if call.targets is None:
        return 0
    return call.targets.shape[-1] if call.targets.ndim == call.logits.ndim else 1


def result_shapes(call: Score) -> list[torch.Size]:
    """Those of the log-probs, and of any statistics. All are float32."""
    logprob = call.logits.shape if call.targets is None else call.targets.shape
    return [logprob, *[call.logits.shape[:-1]] * (3 if call.with_stats else 0)]


def allocate_scores(call: Score, *given: Tensor) -> Scores:
    return _allocate(call, result_shapes(call), given)


def allocate_logprob_and_entropy(call: Score, *given: Tensor) -> Scores:
    """A backend needn't sum the squares, since their output is None and they get no gradient."""
    return _allocate(call, result_shapes(call)[:2], given)


def _allocate(call: Score, shapes: list[torch.Size], given: tuple[Tensor, ...]) -> Scores:
    logprob, *stats = (
        given[at].view(shape) if given else call.logits.new_empty(shape, dtype=torch.float32)
        for at, shape in enumerate(shapes)
    )
    state = None
    if call.keep_state:
        # `Size.numel()` and `len()` would make a compiler specialise on the number of rows.
        state = logprob.new_empty((math.prod(call.logits.shape[:-1]), STATE_WIDTH))
    entropy, logsumexp, sum_p_squared = [*stats, None, None, None][:3]
    return Scores(logprob, entropy, logsumexp, sum_p_squared, state)


def allocate_message(call: Score) -> Message:
    """Zeros, as a backend writes only the edges and targets that the shard holds."""
    shape = (*call.logits.shape[:-1], message.PICKED + targets_per_row(call))
    return Message(call.logits.new_zeros(shape, dtype=torch.int64))


def allocate_logits_grad(call: ScoreGrad) -> LogitsGrad:
    if call.overwrite:
        return LogitsGrad(call.logits.detach())
    return LogitsGrad(contiguous_like(call.logits))
