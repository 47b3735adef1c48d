"""The CUDA backend: hands tensors and sizes to the kernels in csrc/."""

import importlib

from torch import Tensor

from samebits.core.cuda import Fields, launch, rows_fields
from samebits.core.layout import as_rows
from samebits.moe.calls import (
    Combine,
    CombineGrad,
    CombineGrads,
    Dispatch,
    Dispatched,
    Route,
    RouteGrad,
    Routing,
    Single,
)
from samebits.moe.sorting import sort_tables

_C = importlib.import_module("samebits.moe._C")


def route(call: Route, out: Routing) -> None:
    if call.logits.numel():
        launch(
            _C.route,
            call.logits,
            **_as_rows(logits=call.logits, bias=call.bias, replay=call.replay, weights=out.weights),
            experts=out.experts,
            scoring=_scoring(call),
            selection={
                "k": call.k,
                "groups": call.groups,
                "top_groups": call.top_groups,
                "group_max": call.group_max,
            },
        )


def route_backward(call: RouteGrad, out: Single) -> None:
    if call.logits.numel():
        launch(
            _C.route_backward,
            call.logits,
            **_as_rows(logits=call.logits, experts=call.experts, upstream=call.upstream),
            **_as_rows(grad_logits=out.result),
            scoring=_scoring(call),
        )


def dispatch(call: Dispatch, out: Dispatched) -> None:
    if call.experts.numel() == 0:
        out.offsets.zero_()
        return
    few = call.experts.numel() <= _C.MOST_CHOICES_IN_ONE_KERNEL
    launch(
        _C.dispatch,
        call.x,
        **_as_rows(x=call.x, experts=call.experts),
        num_experts=call.num_experts,
        tables=None if few else sort_tables(call)._asdict(),
        out=out._asdict(),
    )


def combine(call: Combine, out: Single) -> None:
    if call.order.numel():
        launch(_C.combine, call.rows, **_as_rows(**call._asdict()), result=out.result)


def combine_backward(call: CombineGrad, out: CombineGrads) -> None:
    if call.order.numel():
        launch(
            _C.combine_backward,
            call.upstream,
            **_as_rows(rows=call.rows, weights=call.weights, order=call.order),
            **_as_rows(upstream=call.upstream, grad_weights=out.grad_weights),
            grad_rows=out.grad_rows,
        )


def _as_rows(**tensors: Tensor | None) -> Fields:
    return {name: None if x is None else rows_fields(as_rows(x)) for name, x in tensors.items()}


def _scoring(call: Route | RouteGrad) -> Fields:
    return {"sigmoid": call.sigmoid, "normalize": call.normalize, "scale": call.scale}
