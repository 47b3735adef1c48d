"""The public functions and their gradient."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from samebits.core.layout import contiguous, writable_in_place
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.logprob.calls import (
    Score,
    ScoreGrad,
    Scores,
    allocate_logits_grad,
    allocate_message,
    allocate_scores,
    shard_span,
)
from samebits.logprob.checks import check_logits, check_values, checked_call, checked_targets
from samebits.logprob.contract import LOGPROB
from samebits.logprob.message import LOCAL_IGNORE_INDEX, local_targets

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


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


def selected_logprob(
    logits: Tensor,
    targets: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
    group: "ProcessGroup | None" = None,
    vocab_offset: int | None = None,
    validate: bool = False,
    inplace_backward: bool = False,
    backend: str | None = None,
) -> Tensor:
    """The float32 log-probabilities of `targets` under `softmax(logits / temperature)`.

    Args:
        logits: `[..., V]` in float32, bfloat16 or float16.
        targets: integers, `[...]` or `[..., K]` for K tokens a row. The result has this shape.
        temperature: a number, or a tensor with one value a row.
        ignore_index: a target that gives 0 and no gradient.
        softcap: replaces each logit x by `softcap * tanh(x / softcap)` before the temperature.
        mask: one value a row. Rows where it is 0 give 0 and no gradient.
        vocab_size: the columns that count; the rest are padding.
        group: the ranks that each hold a slice of the vocabulary, in rank order. `targets` and
            `vocab_size` stay global. A DTensor needs no group.
        vocab_offset: this rank's first id. Passed on every rank, it saves an exchange of widths.
        validate: on a GPU, wait and raise for a bad target or temperature; else its row is NaN.
        inplace_backward: let backward write the gradient over `logits`.
        backend: "cuda", "triton" or "reference". None takes the fastest.
    """
    check_logits(logits, group is not None)
    call = checked_call(
        logits,
        checked_targets(targets, logits),
        sharded=group is not None,
        vocab_offset=vocab_offset,
        temperature=temperature,
        ignore_index=ignore_index,
        softcap=softcap,
        mask=mask,
        vocab_size=vocab_size,
        validate=validate,
        inplace_backward=inplace_backward,
    )
    return _run(_selected_logprob, call, group, backend).logprob


def token_stats(
    logits: Tensor,
    targets: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
    group: "ProcessGroup | None" = None,
    vocab_offset: int | None = None,
    validate: bool = False,
    inplace_backward: bool = False,
    backend: str | None = None,
) -> TokenStats:
    """`selected_logprob`, with each row's entropy, log-sum-exp and sum of p^2 from the same pass.

    A row that is masked, or whose targets are all ignored, gives 0 for each.
    """
    check_logits(logits, group is not None)
    call = checked_call(
        logits,
        checked_targets(targets, logits),
        sharded=group is not None,
        vocab_offset=vocab_offset,
        temperature=temperature,
        ignore_index=ignore_index,
        softcap=softcap,
        mask=mask,
        vocab_size=vocab_size,
        validate=validate,
        inplace_backward=inplace_backward,
        with_stats=True,
    )
    return stats_of(_run(_token_stats, call, group, backend))


def log_softmax(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    inplace_backward: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Whole rows of what `selected_logprob` returns, bit for bit. Padding columns are `-inf`."""
    check_logits(logits)
    call = checked_call(
        logits,
        None,
        temperature=temperature,
        softcap=softcap,
        mask=mask,
        vocab_size=vocab_size,
        validate=validate,
        inplace_backward=inplace_backward,
    )
    if hasattr(logits, "device_mesh"):
        raise TypeError(
            "logits must be a plain tensor, got a DTensor: log_softmax needs whole rows"
        )
    return _log_softmax(call, backend).logprob


def _run(
    op: Op[Score, Scores], call: Score, group: "ProcessGroup | None", backend: str | None
) -> Scores:
    # Imported late, since DTensor takes long and some builds of torch lack torch.distributed.
    if hasattr(call.logits, "device_mesh"):
        from samebits.logprob.shards.dtensor import score_dtensor

        return score_dtensor(op, call, group, backend)
    if group is not None:
        from samebits.logprob.shards.group import score_in_group

        return score_in_group(call, group, backend)
    return op(call, backend)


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
    overwrite = call.inplace_backward and backward.may_overwrite and writable_in_place(call.logits)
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
    if overwrite:  # so that autograd refuses any later use of the logits
        torch.autograd.graph.increment_version(call.logits)
    return {"logits": grad.logits}


_SCORE = Step("score", allocate_scores, check_values)
_GRADIENT = Gradient(
    Step("score_backward", allocate_logits_grad),
    _logits_gradient,
    saves=("logits", "targets", "state"),
    constants=("state",),
)
_selected_logprob = Op(LOGPROB, "selected_logprob", _SCORE, _GRADIENT)
_token_stats = Op(LOGPROB, "token_stats", _SCORE, _GRADIENT)
_log_softmax = Op(LOGPROB, "log_softmax", _SCORE, _GRADIENT)

# A shard's two steps. The second reads only messages, but carries the shard's gradient.
summarize_shard = Op(LOGPROB, "partial_stats", Step("summarize", allocate_message))
merge_shards = Op(LOGPROB, "merge_shards", Step("merge", allocate_scores, check_values), _GRADIENT)
