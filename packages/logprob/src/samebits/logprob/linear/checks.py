"""Checks the head's arguments, and brings them into the form that backends take."""

from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    INTEGERS,
    check_number,
    check_plain_tensor,
    check_same_dtype,
    check_shape,
)
from samebits.logprob import checks
from samebits.logprob.contract import MAX_SCALE, MAX_VOCABULARY, MIN_SCALE
from samebits.logprob.linear.calls import Head, Project, as_score

# FSDP and tensor parallelism both cut a weight's rows, and mean different things by it.
_WHEN_LOCAL = "with group= if it is a shard of the vocabulary"


def checked_projection(
    hidden: Any, weight: Any, bias: Any, logit_scale: Any, may_be_empty: bool
) -> Project:
    check_plain_tensor("hidden", hidden, FLOATS, None, _WHEN_LOCAL)
    check_plain_tensor("weight", weight, FLOATS, hidden.device, _WHEN_LOCAL)
    check_same_dtype("weight", weight, "hidden", hidden)
    if hidden.ndim == 0 or hidden.shape[-1] == 0:
        raise ValueError(f"hidden must be [..., D] with D above 0, got {list(hidden.shape)}")
    depth, fewest = hidden.shape[-1], 0 if may_be_empty else 1
    if (
        weight.ndim != 2
        or weight.shape[1] != depth
        or not fewest <= weight.shape[0] <= MAX_VOCABULARY
    ):
        raise ValueError(
            f"weight must be [V, {depth}] with V from {fewest} to {MAX_VOCABULARY}, "
            f"got {list(weight.shape)}"
        )
    if bias is not None:
        check_plain_tensor("bias", bias, FLOATS, hidden.device, _WHEN_LOCAL)
        check_shape("bias", bias, weight.shape[:1])
    logit_scale = check_number("logit_scale", logit_scale, MIN_SCALE, MAX_SCALE)

    hidden = hidden.reshape(-1, depth)
    if depth % 8:  # the kernels read whole vectors
        hidden, weight = (torch.nn.functional.pad(x, (0, -depth % 8)) for x in (hidden, weight))
    return Project(hidden, weight, None if bias is None else bias.float().contiguous(), logit_scale)


def checked_allowed(allowed: Any, hidden: Tensor) -> Tensor:
    check_plain_tensor("allowed", allowed, INTEGERS, hidden.device)
    rows = hidden.shape[:-1]
    if allowed.ndim != hidden.ndim or allowed.shape[:-1] != rows or allowed.shape[-1] == 0:
        raise ValueError(
            f"allowed must be {list(rows)} with one more size for each row's ids, at least 1; "
            f"got {list(allowed.shape)}"
        )
    return allowed.reshape(-1, allowed.shape[-1]).long().contiguous()


def check_values(call: Head) -> None:
    """Reads tensors, so on a GPU it waits, and runs only on request."""
    if not (call.validate or call.hidden.is_cpu):
        return
    score = as_score(call)
    checks.check_values(score)
    if call.allowed is not None:
        live = (call.targets != call.ignore_index).any(1) | (call.targets.shape[1] == 0)
        ids = call.allowed[live if call.mask is None else live & call.mask]
        vocab_size = checks.checked_vocabulary(score)
        if (bad := ids[ids >= vocab_size]).numel():
            raise ValueError(
                f"allowed must hold ids below {vocab_size} or negative padding, got {bad[0].item()}"
            )
