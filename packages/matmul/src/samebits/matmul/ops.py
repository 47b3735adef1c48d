"""The public functions and their gradient."""

from typing import Any

import torch
from torch import Tensor

from samebits.core.autocast import any_autocast, autocast_input
from samebits.core.fast_path import fast_path
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.core.outputs import check_out
from samebits.matmul.calls import (
    Linear,
    LinearGrad,
    Product,
    allocate_grads,
    allocate_product,
    result_shape,
)
from samebits.matmul.checks import check_values, checked_grouped_linear, checked_linear
from samebits.matmul.contract import MATMUL


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`F.linear`, where a row's result has the same bits in any batch.

    It is `x @ weight.T + bias`, summed in float32, and has the shape `[..., N]`. Under autocast
    all three tensors are first rounded to its dtype, as in `F.linear`.

    Args:
        x: `[..., K]`, in bfloat16, float16 or float32. float32 never runs as TF32.
        weight: `[N, K]`, in x's dtype. It may be a transposed view.
        bias: `[N]`, in x's dtype or float32.
        out_dtype: `torch.float32` gives the unrounded result. None keeps the inputs' dtype.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the `[..., N]` result. Such a call has no gradient.
    """
    if any_autocast():
        x, weight, bias = autocast_input(x), autocast_input(weight), autocast_input(bias)
    run = _fast_linear if getattr(x, "is_cuda", False) else _linear
    return run(x, weight, bias, out_dtype, backend, out)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`linear` for a mixture of experts: each group of rows is multiplied by its own weight.

    The rows `offsets[e]:offsets[e + 1]` use `weight[e]` and `bias[e]`. The result is `[M, N]`.
    The options not listed here are those of `linear`.

    Args:
        x: `[M, K]`, sorted by expert.
        weight: `[E, N, K]`. Pass `weight.mT` for one that is stored as `[E, K, N]`.
        offsets: `[E + 1]` ascending int32 or int64, on x's device. A row before the first or from
            the last on may hold anything, and its result and gradient are zeros.
        bias: `[E, N]`.

    Raises:
        ValueError: on a CPU, if the offsets descend or lie outside x. On a GPU they aren't checked.
    """
    if any_autocast():
        x, weight, bias = autocast_input(x), autocast_input(weight), autocast_input(bias)
    run = _fast_grouped_linear if getattr(x, "is_cuda", False) else _grouped_linear
    return run(x, weight, offsets, bias, out_dtype, backend, out)


def _linear(
    x: Any, weight: Any, bias: Any, out_dtype: Any, backend: str | None, out: Tensor | None
) -> Tensor:
    return _run(_LINEAR, checked_linear(x, weight, bias, out_dtype), backend, out)


def _grouped_linear(
    x: Any,
    weight: Any,
    offsets: Any,
    bias: Any,
    out_dtype: Any,
    backend: str | None,
    out: Tensor | None,
) -> Tensor:
    call = checked_grouped_linear(x, weight, offsets, bias, out_dtype)
    return _run(_GROUPED_LINEAR, call, backend, out)


# On a CPU, looking for a plan would add a quarter to the time of one row.
_fast_linear, _fast_grouped_linear = fast_path(_linear), fast_path(_grouped_linear)


def _run(op: Op[Linear, Product], call: Linear, backend: str | None, out: Tensor | None) -> Tensor:
    if out is None:
        return op(call, backend).result
    check_out(out, result_shape(call), call.out_dtype, call.x.device)
    return op(call, backend, (out,)).result


def _input_gradients(backward: Backward[Linear, Product]) -> dict[str, Tensor | None]:
    call, needs = backward.call, backward.needs
    upstream = backward.grads.result.to(call.weight.dtype)
    grads = backward.run(
        LinearGrad(upstream, call.weight, call.x, call.offsets, "x" in needs, "bias" in needs)
    )
    return {"x": grads.grad_x, "weight": grads.grad_weight, "bias": grads.grad_bias}


_STEP = Step("linear", allocate_product, check_values)
_GRADIENT = Gradient(
    Step("linear_backward", allocate_grads),
    _input_gradients,
    saves=("x", "weight", "offsets"),
    saves_only_for=(("x", "weight"),),
)
_LINEAR = Op(MATMUL, "linear", _STEP, _GRADIENT)
_GROUPED_LINEAR = Op(MATMUL, "grouped_linear", _STEP, _GRADIENT)
