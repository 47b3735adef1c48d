"""The head's steps as core runs them, and their gradients."""

from typing import Any

from torch import Tensor

from samebits.core.op import Backward, Gradient, Op, Step
from samebits.logprob.calls import Scores, shard_span
from samebits.logprob.linear import calls
from samebits.logprob.linear.calls import (
    Grads,
    Head,
    HeadGrad,
    Logits,
    Project,
    ProjectGrad,
)
from samebits.logprob.linear.checks import check_values
from samebits.logprob.linear.contract import LINEAR
from samebits.logprob.message import local_targets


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


project = Op(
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
summarize = Op(LINEAR, "linear_partial_stats", Step("summarize", calls.allocate_message))
merge = Op(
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
