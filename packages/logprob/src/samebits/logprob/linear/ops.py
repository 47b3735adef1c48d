"""The head's public functions."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samebits.core.fast_path import fast_path
from samebits.core.outputs import check_out
from samebits.logprob.calls import Scores
from samebits.logprob.checks import checked_call, checked_out, checked_targets
from samebits.logprob.linear import calls, steps
from samebits.logprob.linear.calls import (
    Head,
)
from samebits.logprob.linear.checks import checked_allowed, checked_projection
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
    """An LM head's float32 logits, `[..., V]`, with the same bits in any batch.

    They are `(hidden @ weight.T + bias) * logit_scale`. Sample from these in the rollout:
    `selected_logprob` of them equals `linear_logprob` on the same backend, bit for bit.

    Args:
        hidden: `[..., D]` in bfloat16, float16 or float32.
        weight: `[V, D]` in the same dtype.
        bias: `[V]`.
        logit_scale: multiplies the logits.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the result. Such a call has no gradient.
    """
    call = checked_projection(hidden, weight, bias, logit_scale, may_be_empty=True)
    shape = (*hidden.shape[:-1], weight.shape[0])
    if out is None:
        return steps.project(call, backend).logits.view(shape)
    check_out(out, shape, torch.float32, hidden.device)
    return steps.project(call, backend, (out,)).logits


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
    """The targets' log-probs straight from hidden states, without storing all the logits.

    It equals `selected_logprob(project(hidden, weight, bias), targets)`. The options not listed
    here are those of `selected_logprob`.

    Args:
        hidden: `[..., D]` in bfloat16, float16 or float32.
        weight: `[V, D]` in the same dtype. With `group`, this rank's rows.
        targets: integers, `[...]` or `[..., K]` for K tokens in a row. The result has this shape.
        bias: `[V]`.
        logit_scale: multiplies the logits, before `softcap` and `temperature`.
        allowed: `[..., A]`, the ids that each row's sampler could draw, padded with negative
            numbers. All other logits become `-inf`.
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
    """`token_stats` straight from hidden states, without storing all the logits.

    The arguments are those of `linear_logprob`, but `out` is a `TokenStats`.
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
    messages = steps.summarize(detached, backend).message[None]
    if group is not None:
        messages = exchange.gathered(messages, group)
    scores = steps.merge(call._replace(messages=messages), backend, given)
    if given:
        return scores
    entropy, logsumexp, sum_p_squared = (
        None if values is None else values.view(hidden.shape[:-1]) for values in scores[1:4]
    )
    return Scores(scores.logprob.view(targets.shape), entropy, logsumexp, sum_p_squared, None)
