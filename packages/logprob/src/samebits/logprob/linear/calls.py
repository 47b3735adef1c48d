"""What every backend implements: `project`, `project_backward`, `summarize`, `merge` and
`score_backward`. Each takes `(call, out)`.

`hidden` is `[N, D]` and `weight` `[V, D]`, in one dtype and with D a multiple of 8. The other
tensors are contiguous, and `bias` is float32.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.logprob import calls
from samebits.logprob.calls import Message, Score, Scores


class Project(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    logit_scale: float


class Logits(NamedTuple):
    logits: Tensor


class ProjectGrad(NamedTuple):
    hidden: Tensor
    weight: Tensor
    grad_logits: Tensor  # any strides
    logit_scale: float
    needs_hidden: bool
    needs_weight: bool
    needs_bias: bool


class Head(NamedTuple):
    """A `Score` of a shard whose logits are never stored. Without a group, that shard is all."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    logit_scale: float
    allowed: Tensor | None  # int64 `[N, A]`
    targets: Tensor  # `[N, K]`
    mask: Tensor | None
    temperatures: Tensor | None
    temperature: float
    softcap: float | None
    vocab_size: int
    ignore_index: int
    with_stats: bool
    validate: bool
    vocab_offset: int
    group_name: str | None
    ranks: int
    messages: Tensor | None = None


class HeadGrad(NamedTuple):
    """Ids count from the weight's first row, and the upstream gradients hold the logit scale."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    logit_scale: float
    allowed: Tensor | None
    targets: Tensor  # int64, with LOCAL_IGNORE_INDEX
    state: Tensor
    grad_logprob: Tensor | None
    grad_entropy: Tensor | None
    grad_logsumexp: Tensor | None
    grad_sum_p_squared: Tensor | None
    softcap: float | None
    width: int  # the weight's rows that aren't padding
    needs_hidden: bool
    needs_weight: bool
    needs_bias: bool


class Grads(NamedTuple):
    hidden: Tensor | None  # float32, since other shards' may be added to it
    weight: Tensor | None
    bias: Tensor | None


def absent_logits(hidden: Tensor, width: int) -> Tensor:
    """Stands in for the logits where only their shape and device count."""
    return hidden.new_empty(()).expand(*hidden.shape[:-1], width)


def as_score(call: Head) -> Score:
    return Score(
        absent_logits(call.hidden, call.weight.shape[0]),
        call.targets,
        call.mask,
        call.temperatures,
        call.temperature,
        call.softcap,
        call.vocab_size,
        call.ignore_index,
        call.with_stats,
        keep_state=True,
        validate=call.validate,
        inplace_backward=False,
        vocab_offset=call.vocab_offset,
        messages=call.messages,
    )


def allocate_logits(call: Project, *given: Tensor) -> Logits:
    shape = (call.hidden.shape[0], call.weight.shape[0])
    return Logits(
        given[0].view(shape) if given else call.hidden.new_empty(shape, dtype=torch.float32)
    )


def allocate_message(call: Head) -> Message:
    return calls.allocate_message(as_score(call))


def allocate_scores(call: Head, *given: Tensor) -> Scores:
    return calls.allocate_scores(as_score(call), *given)


def allocate_project_grads(call: ProjectGrad) -> Grads:
    return _allocate_grads(call)


def allocate_head_grads(call: HeadGrad) -> Grads:
    return _allocate_grads(call)


def _allocate_grads(call: ProjectGrad | HeadGrad) -> Grads:
    hidden, weight = call.hidden, call.weight
    return Grads(
        hidden.new_empty(hidden.shape, dtype=torch.float32) if call.needs_hidden else None,
        weight.new_empty(weight.shape) if call.needs_weight else None,
        weight.new_empty(weight.shape[:1], dtype=torch.float32) if call.needs_bias else None,
    )
