"""The head's public functions and their gradients."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samebits.core.fast_path import fast_path
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.core.outputs import check_out
from samebits.logprob.calls import Scores, shard_span
from samebits.logprob.checks import checked_call, checked_out, checked_targets
from samebits.logprob.linear import calls
from samebits.logprob.linear.calls import (
    LINEAR,
    Grads,
    Head,
    HeadGrad,
    Logits,
    Project,
    ProjectGrad,
)
from samebits.logprob.linear.checks import check_values, checked_allowed, checked_projection
from samebits.logprob.message import local_targets
from samebits.logprob.stats import TokenStats, stats_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@fast_path
def project(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    logit_scale: float = 1.0,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The float32 logits `(hidden @ weight.T + bias) * logit_scale`, the same in every batch.

    `selected_logprob` of them equals `linear_logprob` on the same backend, bit for bit.
    """
    call = checked_projection(hidden, weight, bias, logit_scale, may_be_empty=True)
    shape = (*hidden.shape[:-1], weight.shape[0])
    if out is None:
        return _project(call, backend).logits.view(shape)
    check_out(out, shape, torch.float32, hidden.device)
    return _project(call, backend, (out,)).logits


@fast_path
def linear_logprob(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    allowed: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
    group: "ProcessGroup | None" = None,
    vocab_offset: int | None = None,
    validate: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`selected_logprob(project(hidden, weight, bias), targets)`, without the `[N, V]` logits.

    Args:
        hidden: `[..., D]` in bfloat16, float16 or float32.
        weight: `[V, D]` in the same dtype. With `group`, this rank's rows.
        targets: integers, `[...]` or `[..., K]` for K tokens a row. The result has this shape.
        bias: `[V]`.
        logit_scale: multiplies the logits, before `softcap` and `temperature`.
        allowed: `[..., A]`, the ids that each row's sampler could draw, padded with negative
            numbers. All other logits become `-inf`.

    The other options are those of `selected_logprob`.
    """
    scores = _score(
        hidden,
        weight,
        targets,
        bias,
        logit_scale,
        allowed,
        group,
        backend,
        out,
        temperature=temperature,
        ignore_index=ignore_index,
        softcap=softcap,
        mask=mask,
        vocab_size=vocab_size,
        vocab_offset=vocab_offset,
        validate=validate,
    )
    return scores.logprob


@fast_path
def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    allowed: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
    group: "ProcessGroup | None" = None,
    vocab_offset: int | None = None,
    validate: bool = False,
    backend: str | None = None,
    out: TokenStats | None = None,
) -> TokenStats:
    """`linear_logprob`, with each row's entropy, log-sum-exp and sum of p^2 from the same pass."""
    scores = _score(
        hidden,
        weight,
        targets,
        bias,
        logit_scale,
        allowed,
        group,
        backend,
        out,
        temperature=temperature,
        ignore_index=ignore_index,
        softcap=softcap,
        mask=mask,
        vocab_size=vocab_size,
        vocab_offset=vocab_offset,
        validate=validate,
        with_stats=True,
    )
    return stats_of(scores)


def _score(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    allowed: Tensor | None,
    group: "ProcessGroup | None",
    backend: str | None,
    out: Tensor | TokenStats | None,
    **options: Any,
) -> Scores:
    sharded = group is not None
    projection = checked_projection(hidden, weight, bias, logit_scale, may_be_empty=sharded)
    logits = calls.absent_logits(hidden, weight.shape[0])
    targets = checked_targets(targets, logits)
    score = checked_call(logits, targets, sharded=sharded, inplace_backward=False, **options)
    allowed = None if allowed is None else checked_allowed(allowed, hidden)
    given, offset = checked_out(out, score), score.vocab_offset
    if group is not None:
        from samebits.logprob.shards import exchange  # some builds lack torch.distributed

        exchange.check_group(group)
        if offset is None:
            offset = exchange.exchanged_offset(weight.shape[0], weight.device, group)

    rows = projection.hidden.shape[0]
    call = Head(
        *projection,
        allowed,
        targets.view(rows, targets.shape[-1] if targets.ndim == hidden.ndim else 1),
        None if score.mask is None else score.mask.view(rows),
        None if score.temperatures is None else score.temperatures.view(rows),
        score.temperature,
        score.softcap,
        score.vocab_size,
        score.ignore_index,
        score.with_stats,
        score.validate,
        vocab_offset=offset or 0,
        group_name=None if group is None else group.group_name,
        ranks=1 if group is None else group.size(),
    )
    detached = call._replace(
        hidden=call.hidden.detach(),
        weight=call.weight.detach(),
        bias=None if call.bias is None else call.bias.detach(),
    )
    messages = _summarize(detached, backend).message[None]
    if group is not None:
        messages = exchange.gathered(messages, group)
    scores = _merge(call._replace(messages=messages), backend, given)
    if given:
        return scores
    entropy, logsumexp, sum_p_squared = (
        None if values is None else values.view(hidden.shape[:-1]) for values in scores[1:4]
    )
    return Scores(scores.logprob.view(targets.shape), entropy, logsumexp, sum_p_squared, None)


def _project_gradients(backward: Backward[Project, Logits]) -> dict[str, Tensor | None]:
    call, upstream = backward.call, backward.grads.logits
    grads: Grads = backward.run(
        ProjectGrad(call.hidden, call.weight, upstream, call.logit_scale, *_needs(backward))
    )
    hidden = None if grads.hidden is None else grads.hidden.to(call.hidden.dtype)
    return grads._replace(hidden=hidden)._asdict()


def _head_gradients(backward: Backward[Head, Scores]) -> dict[str, Tensor | None]:
    call, span = backward.call, shard_span(calls.as_score(backward.call))
    assert backward.out.state is not None
    grad_logprob, grad_entropy, grad_logsumexp, grad_squares = (
        None if grad is None else (grad * call.logit_scale).contiguous()
        for grad in backward.grads[:4]
    )
    grads: Grads = backward.run(
        HeadGrad(
            call.hidden,
            call.weight,
            call.bias,
            call.logit_scale,
            None if call.allowed is None else call.allowed - span.start,
            local_targets(call.targets, call.ignore_index, span.start),
            backward.out.state,
            grad_logprob,
            grad_entropy,
            grad_logsumexp,
            grad_squares,
            call.softcap,
            span.width,
            *_needs(backward),
        )
    )
    hidden = grads.hidden
    if hidden is not None and call.group_name is not None:
        from samebits.logprob.shards.exchange import sum_in_rank_order

        hidden = sum_in_rank_order(hidden, call.hidden.dtype, call.group_name, call.ranks)
    return grads._replace(hidden=None if hidden is None else hidden.to(call.hidden.dtype))._asdict()


def _needs(backward: Backward[Any, Any]) -> tuple[bool, bool, bool]:
    return "hidden" in backward.needs, "weight" in backward.needs, "bias" in backward.needs


_project = Op(
    LINEAR,
    "project",
    Step("project", calls.allocate_logits),
    Gradient(
        Step("project_backward", calls.allocate_project_grads),
        _project_gradients,
        saves=("hidden", "weight"),
    ),
)
# As for a shard of logits, the second step reads only messages, but carries the gradient.
_summarize = Op(LINEAR, "linear_partial_stats", Step("summarize", calls.allocate_message))
_merge = Op(
    LINEAR,
    "linear_logprob",
    Step("merge", calls.allocate_scores, check_values),
    Gradient(
        Step("score_backward", calls.allocate_head_grads),
        _head_gradients,
        saves=("hidden", "weight", "bias", "allowed", "targets", "state"),
        constants=("state",),
    ),
)
