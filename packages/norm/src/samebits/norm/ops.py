"""The public functions and their gradient."""

from typing import Literal

import torch
from torch import Tensor

from samebits.core.fast_path import fast_path
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.norm.calls import (
    Normalize,
    Normalized,
    NormalizeGrad,
    allocate_gradients,
    allocate_normalized,
)
from samebits.norm.checks import checked_call, checked_outs, with_gate, with_residual
from samebits.norm.contract import NORM

Rounding = Literal["once", "eager"]


@fast_path
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    weight_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """RMSNorm over the last dimension, computed in float32. The result has x's shape.

    It is `x / sqrt(mean(x²) + eps) * (weight + weight_offset) + bias`.

    Args:
        x: `[..., H]`, in float32, bfloat16 or float16.
        weight, bias: `[H]`, each in any of those dtypes.
        eps: added to the mean square.
        weight_offset: added to the weight in float32; Gemma has 1.
        rounding: "once" rounds only the result. "eager" also rounds before the weight and after
            it, as Llama's code does.
        weight_dtype: rounds the weight and bias to this dtype as they are read, so that a float32
            master gives the result of its copy. Their gradients keep their own dtypes.
        out_dtype: the result's dtype. None keeps x's.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the result. Such a call has no gradient.
    """
    call = checked_call(x, weight, bias, eps, weight_offset, rounding, weight_dtype, out_dtype)
    return _rms_norm(call, backend, checked_outs(call, out)).y


@fast_path
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    weight_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """LayerNorm over the last dimension, computed in float32. The result has x's shape.

    It is `rms_norm` of `x - mean(x)`, with the same arguments and PyTorch's default `eps`.
    """
    call = checked_call(
        x, weight, bias, eps, weight_offset, rounding, weight_dtype, out_dtype, centred=True
    )
    return _layer_norm(call, backend, checked_outs(call, out)).y


@fast_path
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    weight_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Adds x to the residual stream and applies `rms_norm` to the sum, in one pass.

    The bits are those of the two steps. The arguments not listed here are those of `rms_norm`.

    Args:
        residual: of x's shape, in x's dtype or float32. The sum has its dtype.
        out_dtype: y's dtype. None keeps x's, whatever the residual's is.
        out: where to write y, or a pair for y and the sum. Such a call has no gradient.

    Returns:
        `(y, sum)`, where `sum = x + residual` and `y = rms_norm(sum, weight)`. Both have x's shape.
    """
    call = checked_call(x, weight, None, eps, weight_offset, rounding, weight_dtype, out_dtype)
    call = with_residual(call, residual)
    y, total, _ = _add_rms_norm(call, backend, checked_outs(call, out))
    assert total is not None
    return y, total


@fast_path
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    activation: Literal["silu", "sigmoid"] = "silu",
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    weight_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """RMSNorm times an activated gate, `rms_norm(x, weight) * activation(gate)`, in one pass.

    The activation stays in float32. The arguments not listed here are those of `rms_norm`.

    Args:
        gate: of x's shape, in float32, bfloat16 or float16.
        activation: Qwen3.5 has "silu", and Kimi Linear "sigmoid".
    """
    call = checked_call(x, weight, None, eps, weight_offset, rounding, weight_dtype, out_dtype)
    call = with_gate(call, gate, activation)
    return _gated_rms_norm(call, backend, checked_outs(call, out)).y


def _input_gradients(backward: Backward[Normalize, Normalized]) -> dict[str, Tensor | None]:
    call, out, upstream, needs = backward.call, backward.out, backward.grads, backward.needs
    if upstream.y is None:
        assert upstream.total is not None
        grad = upstream.total + 0.0  # as a zero gradient of y would, this turns -0 into +0
        return {"x": grad.to(call.x_dtype), "residual": grad}
    assert out.stats is not None
    grads = backward.run(
        NormalizeGrad(
            call.x if out.total is None else out.total,
            call.gate,
            call.weight,
            out.stats,
            upstream.y,
            upstream.total,
            "weight" in needs,
            call.bias.dtype if call.bias is not None and "bias" in needs else None,
            *call[7:],  # the options, from `centred` on
        )
    )
    return {
        "x": grads.x if grads.narrow_x is None else grads.narrow_x,
        "residual": None if out.total is None else grads.x,
        "gate": grads.gate,
        "weight": grads.weight,
        "bias": grads.bias,
    }


def _op(name: str, *saves: str) -> Op[Normalize, Normalized]:
    backward = Step("normalize_backward", allocate_gradients)
    gradient = Gradient(backward, _input_gradients, (*saves, "weight", "stats"), ("stats",))
    return Op(NORM, name, Step("normalize", allocate_normalized), gradient)


_rms_norm = _op("rms_norm", "x", "bias")
_layer_norm = _op("layer_norm", "x", "bias")
_add_rms_norm = _op("add_rms_norm", "total")
_gated_rms_norm = _op("gated_rms_norm", "x", "gate")
