"""The operator's steps and their gradient, for whole rows and for shards."""

import torch
from torch import Tensor

from samebits.core.layout import contiguous
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.logprob import inplace
from samebits.logprob.calls import (
    Score,
    ScoreGrad,
    Scores,
    allocate_logits_grad,
    allocate_logprob_and_entropy,
    allocate_message,
    allocate_scores,
    shard_span,
)
from samebits.logprob.checks import check_values
from samebits.logprob.contract import LOGPROB
from samebits.logprob.message import LOCAL_IGNORE_INDEX, local_targets


def _logits_gradient(backward: Backward[Score, Scores]) -> dict[str, Tensor | None]:
    call, grads = backward.call, backward.grads
    assert backward.out.state is not None
    targets, vocab_size, ignore_index = call.targets, call.vocab_size, call.ignore_index
    if call.vocab_offset is not None and targets is not None:
        span = shard_span(call)
        if span.width == 0:
            return {"logits": torch.zeros_like(call.logits)}
        targets = local_targets(targets, ignore_index, span.start)
        vocab_size, ignore_index = span.width, LOCAL_IGNORE_INDEX
    inplace.check_intact(call.logits)
    overwrite = call.inplace_backward and backward.may_overwrite and inplace.is_safe(call.logits)
    grad = backward.run(
        ScoreGrad(
            call.logits,
            targets,
            backward.out.state,
            grads.logprob if call.targets is None else contiguous(grads.logprob),
            contiguous(grads.entropy),
            contiguous(grads.logsumexp),
            contiguous(grads.sum_p_squared),
            call.softcap,
            vocab_size,
            ignore_index,
            overwrite,
        )
    )
    if overwrite:
        inplace.refuse_later_uses(call.logits)
    return {"logits": grad.logits}


_SCORE = Step("score", allocate_scores, check_values)
_GRADIENT = Gradient(
    Step("score_backward", allocate_logits_grad),
    _logits_gradient,
    saves=("logits", "targets", "state"),
    constants=("state",),
)
selected_logprob = Op(LOGPROB, "selected_logprob", _SCORE, _GRADIENT)
token_stats = Op(LOGPROB, "token_stats", _SCORE, _GRADIENT)
logprob_and_entropy = Op(
    LOGPROB,
    "logprob_and_entropy",
    Step("score", allocate_logprob_and_entropy, check_values),
    _GRADIENT,
)
log_softmax = Op(LOGPROB, "log_softmax", _SCORE, _GRADIENT)

# A shard's two steps. The second reads only messages, but carries the shard's gradient.
summarize_shard = Op(LOGPROB, "partial_stats", Step("summarize", allocate_message))
merge_shards = Op(LOGPROB, "merge_shards", Step("merge", allocate_scores, check_values), _GRADIENT)
