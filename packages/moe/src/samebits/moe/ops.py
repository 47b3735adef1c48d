"""The public functions and their gradients."""

from typing import Literal

import torch
from torch import Tensor

from samebits.core.fast_path import fast_path
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.core.several_outputs import checked_out_tuple
from samebits.moe import calls, checks
from samebits.moe.calls import (
    Combine,
    CombineGrad,
    Dispatch,
    Dispatched,
    Route,
    RouteGrad,
    Routing,
    Single,
)
from samebits.moe.contract import MOE


@fast_path
def route(
    logits: Tensor,
    k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_score: Literal["top2", "max"] = "top2",
    experts: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
    backend: str | None = None,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
) -> Routing:
    """Chooses each token's k best experts from a router's logits. Ties go to the lowest id.

    Args:
        logits: `[..., E]`, in float32, bfloat16 or float16.
        k: how many experts each token gets.
        scoring: "softmax" or "sigmoid", which turns the logits into scores.
        normalize: divide the chosen scores by their sum. A softmax is then one after the top-k.
        scale: multiplies the weights.
        bias: `[E]`, added to the scores for the selection alone. It gets no gradient.
        groups: cuts the experts into this many equal groups of neighbours.
        top_groups: a token chooses only among the experts of this many of its best groups.
        group_score: a group's score is the sum of its best two, or with "max" its best.
        experts: `[..., k]` ids to use in place of a selection, such as those that the rollout
            chose. One out of range gets weight 0.
        out_dtype: of the weights: float32, or the logits' dtype.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the weights, or both results. Such a call has no gradient.
    """
    selection = bias, groups, top_groups, group_score, experts
    call = checks.checked_route(logits, k, scoring, normalize, scale, *selection, out_dtype)
    if out is None:
        return _ROUTE(call, backend)
    given = checked_out_tuple(out, calls.routing_layouts(call), logits.device)
    return _ROUTE(call, backend, given)


@fast_path
def dispatch(
    x: Tensor,
    experts: Tensor,
    num_experts: int,
    *,
    backend: str | None = None,
    out: Tensor | tuple[Tensor, Tensor, Tensor] | None = None,
) -> Dispatched:
    """Copies each token once for each of its experts, sorted by expert and then by token.

    Args:
        x: `[..., H]`, in float32, bfloat16 or float16.
        experts: `[..., k]`, in int64 or int32. An id outside `[0, num_experts)` is dropped: it gets
            a row of zeros past the last offset, which `combine` skips.
        num_experts: how many experts there are, or how many this rank holds.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the rows, or all three results. Such a call has no gradient.
    """
    call = checks.checked_dispatch(x, experts, num_experts)
    if out is None:
        return _DISPATCH(call, backend)
    given = checked_out_tuple(out, calls.dispatched_layouts(call), x.device)
    return _DISPATCH(call, backend, given)


@fast_path
def combine(
    rows: Tensor,
    weights: Tensor,
    order: Tensor,
    *,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Undoes `dispatch`: adds up each token's rows, each times its weight, in float32.

    The result is `[..., H]`, in the dtype of `rows`.

    Args:
        rows: `[M, H]`, the experts' results for the rows of `dispatch`. H may have changed.
        weights: `[..., k]`, in any of the three float types.
        order: `[..., k]`, as `dispatch` returned it.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the result. Such a call has no gradient.
    """
    call = checks.checked_combine(rows, weights, order)
    if out is None:
        return _COMBINE(call, backend).result
    given = checked_out_tuple(out, calls.combined_layouts(call), rows.device)
    return _COMBINE(call, backend, given).result


def _route_gradient(backward: Backward[Route, Routing]) -> dict[str, Tensor | None]:
    call, tensors = backward.call, (backward.out.experts, backward.grads.weights)
    grads = backward.run(RouteGrad(call.logits, *tensors, call.sigmoid, call.normalize, call.scale))
    return {"logits": grads.result}


def _dispatch_gradient(backward: Backward[Dispatch, Dispatched]) -> dict[str, Tensor | None]:
    return {"x": backward.run(Combine(backward.grads.rows, None, backward.out.order)).result}


def _combine_gradients(backward: Backward[Combine, Single]) -> dict[str, Tensor | None]:
    call, needs = backward.call, backward.needs
    assert call.weights is not None
    rows = call.rows if "weights" in needs else None
    grads = backward.run(
        CombineGrad(backward.grads.result, rows, call.weights, call.order, "rows" in needs)
    )
    return {"rows": grads.grad_rows, "weights": grads.grad_weights}


_ROUTE = Op(
    MOE,
    "route",
    Step("route", calls.allocate_routing),
    Gradient(
        Step("route_backward", calls.allocate_logit_grads),
        _route_gradient,
        saves=("logits", "experts"),
        constants=("experts",),
    ),
)
_DISPATCH = Op(
    MOE,
    "dispatch",
    Step("dispatch", calls.allocate_dispatched),
    Gradient(
        Step("combine", calls.allocate_combined),
        _dispatch_gradient,
        saves=("order",),
        constants=("offsets", "order"),
    ),
)
_COMBINE = Op(
    MOE,
    "combine",
    Step("combine", calls.allocate_combined, checks.check_order),
    Gradient(
        Step("combine_backward", calls.allocate_combine_grads),
        _combine_gradients,
        saves=("rows", "weights", "order"),
    ),
)
