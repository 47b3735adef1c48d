"""What every backend implements: `route`, `dispatch`, `combine` and their backward steps.

The backward of `dispatch` is `combine`. A choice is one of a token's k experts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import contiguous_like

Layout = tuple[tuple[int, ...], torch.dtype]


class Route(NamedTuple):
    logits: Tensor
    bias: Tensor | None  # None with `replay`
    replay: Tensor | None
    k: int
    sigmoid: bool
    normalize: bool
    scale: float
    groups: int  # 1 where no group is left out
    top_groups: int
    group_max: bool  # a group's score is its best key, and not the sum of its best two
    weights_dtype: torch.dtype


class Routing(NamedTuple):
    """The experts that `route` chose for each token, and their weights.

    Attributes:
        weights: `[..., k]`, differentiable in the logits.
        experts: `[..., k]` ids in int64, best first.
    """

    weights: Tensor
    experts: Tensor


class RouteGrad(NamedTuple):
    logits: Tensor
    experts: Tensor
    upstream: Tensor
    sigmoid: bool
    normalize: bool
    scale: float


class Dispatch(NamedTuple):
    x: Tensor
    experts: Tensor
    num_experts: int


class Dispatched(NamedTuple):
    """The tokens sorted by expert, as `dispatch` returns them.

    Attributes:
        rows: `[M, H]`, a copy of a token for each of its k experts.
        offsets: `[num_experts + 1]` in int32. Expert e has `rows[offsets[e]:offsets[e + 1]]`.
        order: `[..., k]` in int32, for `combine`. `order[..., j]` is the row of a token's choice j.
    """

    rows: Tensor
    offsets: Tensor
    order: Tensor


class Combine(NamedTuple):
    rows: Tensor
    weights: Tensor | None  # None for all ones, which makes it `dispatch`'s backward
    order: Tensor


class CombineGrad(NamedTuple):
    upstream: Tensor
    rows: Tensor | None  # None if the weights need no gradient
    weights: Tensor
    order: Tensor
    wants_rows: bool


class CombineGrads(NamedTuple):
    grad_rows: Tensor | None
    grad_weights: Tensor | None


class Single(NamedTuple):
    result: Tensor


def routing_layouts(call: Route) -> list[Layout]:
    shape = (*call.logits.shape[:-1], call.k)
    return [(shape, call.weights_dtype), (shape, torch.int64)]


def dispatched_layouts(call: Dispatch) -> list[Layout]:
    return [
        ((call.experts.numel(), call.x.shape[-1]), call.x.dtype),
        ((call.num_experts + 1,), torch.int32),
        (tuple(call.experts.shape), torch.int32),
    ]


def combined_layouts(call: Combine) -> list[Layout]:
    return [((*call.order.shape[:-1], call.rows.shape[1]), call.rows.dtype)]


def allocate_routing(call: Route, *given: Tensor) -> Routing:
    return Routing(*_allocated(call.logits, routing_layouts(call), given))


def allocate_logit_grads(call: RouteGrad) -> Single:
    return Single(contiguous_like(call.logits))


def allocate_dispatched(call: Dispatch, *given: Tensor) -> Dispatched:
    return Dispatched(*_allocated(call.x, dispatched_layouts(call), given))


def allocate_combined(call: Combine, *given: Tensor) -> Single:
    return Single(*_allocated(call.rows, combined_layouts(call), given))


def allocate_combine_grads(call: CombineGrad) -> CombineGrads:
    shape = call.order.numel(), call.upstream.shape[-1]
    return CombineGrads(
        call.upstream.new_empty(shape) if call.wants_rows else None,
        None if call.rows is None else contiguous_like(call.weights),
    )


def _allocated(like: Tensor, layouts: list[Layout], given: tuple[Tensor, ...]) -> list[Tensor]:
    return [*given, *(like.new_empty(shape, dtype=dtype) for shape, dtype in layouts[len(given) :])]
