"""Checks the public functions' arguments, and brings them into the form that backends take."""

from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    INDICES,
    check_choice,
    check_dtype,
    check_flag,
    check_integer,
    check_number,
    check_plain_tensor,
    check_same_shape,
    check_shape,
)
from samebits.moe.calls import Combine, Dispatch, Route
from samebits.moe.contract import MOST_CHOICES, MOST_EXPERTS, MOST_GROUPS, MOST_ROWS

_LARGEST = torch.finfo(torch.float32).max


def checked_route(
    logits: Any,
    k: Any,
    scoring: Any,
    normalize: Any,
    scale: Any,
    bias: Any,
    groups: Any,
    top_groups: Any,
    group_score: Any,
    experts: Any,
    out_dtype: Any,
) -> Route:
    check_plain_tensor("logits", logits, FLOATS)
    if logits.ndim == 0 or not 1 <= logits.shape[-1] <= MOST_EXPERTS:
        raise ValueError(
            f"logits must be [..., E], with E from 1 to {MOST_EXPERTS}, got {list(logits.shape)}"
        )
    count = logits.shape[-1]
    k = check_integer("k", k, 1, min(count, MOST_CHOICES))
    check_choice("scoring", scoring, ("softmax", "sigmoid"))
    check_choice("group_score", group_score, ("top2", "max"))
    check_dtype("out_dtype", out_dtype, (torch.float32, logits.dtype))
    if bias is not None:
        check_plain_tensor("bias", bias, FLOATS, logits.device)
        check_shape("bias", bias, (count,))
    groups, top_groups = _checked_groups(count, k, groups, top_groups, group_score)
    if experts is not None:
        check_plain_tensor("experts", experts, INDICES, logits.device)
        check_shape("experts", experts, (*logits.shape[:-1], k))
        bias, groups, top_groups = None, 1, 1
    return Route(
        logits,
        None if bias is None else bias.detach(),
        experts,
        k,
        scoring == "sigmoid",
        check_flag("normalize", normalize),
        check_number("scale", scale, 0.0, _LARGEST),
        groups,
        top_groups,
        group_score == "max",
        out_dtype,
    )


def checked_dispatch(x: Any, experts: Any, num_experts: Any) -> Dispatch:
    check_plain_tensor("x", x, FLOATS)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must be [..., H], with H at least 1, got {list(x.shape)}")
    check_plain_tensor("experts", experts, INDICES, x.device)
    _check_choices("experts", experts)
    check_shape("experts", experts, (*x.shape[:-1], experts.shape[-1]))
    return Dispatch(x, experts, check_integer("num_experts", num_experts, 1, MOST_EXPERTS))


def checked_combine(rows: Any, weights: Any, order: Any) -> Combine:
    check_plain_tensor("rows", rows, FLOATS)
    check_plain_tensor("weights", weights, FLOATS, rows.device)
    check_plain_tensor("order", order, (torch.int32,), rows.device)
    _check_choices("order", order)
    check_same_shape("weights", weights, "order", order)
    if rows.ndim != 2 or rows.shape[0] != order.numel() or rows.shape[1] == 0:
        raise ValueError(
            f"rows must be [{order.numel()}, H], a row for each entry of order, with H at least 1; "
            f"got {list(rows.shape)}"
        )
    return Combine(rows, weights, order)


def check_order(call: Combine) -> None:
    """A GPU's tensor isn't read, as that would wait."""
    if call.order.is_cpu:
        named = torch.maximum(call.order, ~call.order).flatten()
        if not torch.equal(named.sort().values, torch.arange(len(named), device="cpu").int()):
            raise ValueError("order must name each row once, as the one from dispatch does")


def _checked_groups(
    count: int, k: int, groups: Any, top_groups: Any, group_score: str
) -> tuple[int, int]:
    groups = check_integer("groups", groups, 1, MOST_GROUPS)
    if count % groups:
        raise ValueError(f"groups must divide the {count} experts, got {groups}")
    if top_groups is None and groups > 1:
        raise ValueError(f"top_groups must say how many of the {groups} groups to keep, got None")
    top_groups = 1 if top_groups is None else check_integer("top_groups", top_groups, 1, groups)
    if top_groups == groups:
        return 1, 1
    size = count // groups
    if k > top_groups * size:
        raise ValueError(
            f"k must be at most the {top_groups * size} experts of top_groups, got {k}"
        )
    if group_score == "top2" and size < 2:
        raise ValueError("group_score='top2' needs two experts in a group, got one")
    return groups, top_groups


def _check_choices(name: str, value: Tensor) -> None:
    if value.ndim == 0 or not 1 <= value.shape[-1] <= MOST_CHOICES:
        raise ValueError(
            f"{name} must be [..., k], with k from 1 to {MOST_CHOICES}, got {list(value.shape)}"
        )
    if not torch.compiler.is_compiling() and value.numel() > MOST_ROWS:
        raise ValueError(f"{name} must have at most {MOST_ROWS} entries, got {value.numel()}")
