"""The fused options: from a call's inputs to the terms of the recurrence, and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.numerics import LOG2E
from samebits.core.numerics.reference import divide, exp2, log, sqrt, tree_sum
from samebits.linattn.calls import Call, state_dtype
from samebits.linattn.contract import NORM_EPSILON


class Features(NamedTuple):
    """Each is `[..., HV, width]` in the state's dtype, with a width of 1 for one value a head."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    b: Tensor
    w: Tensor


def features_of(call: Call) -> Features:
    q, k, v, g, b = (widened(call, x) for x in (call.q, call.k, call.v, call.g, call.b))
    if call.normalize:
        q, k = q / _norm(q), k / _norm(k)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    if call.gate != "log":
        rate, a = _gate_terms(call)
        g = (
            -rate * _softplus(a)
            if call.gate == "softplus"
            else call.lower_bound * _sigmoid(rate * a)
        )
    if call.beta_range:
        b = call.beta_range * _sigmoid(b)
    return Features(q, k, v, g, b, b if call.w is None else widened(call, call.w))


def input_gradients(call: Call, grads: Features) -> dict[str, Tensor]:
    """By name. Those of A_log and dt_bias are there whenever the gate is fused."""
    found = grads._asdict()
    for name in ("q", "k"):
        x = widened(call, getattr(call, name))
        grad = tree_sum(found[name].unflatten(2, (x.shape[2], -1)).transpose(3, 4))
        if call.normalize:
            norm = _norm(x)
            unit = x / norm
            grad = (grad - unit * tree_sum(grad * unit)[..., None]) / norm
        found[name] = grad
    if call.w is None:
        found["b"] = grads.b + grads.w
    if call.beta_range:
        found["b"] = found["b"] * call.beta_range * _sigmoid_slope(widened(call, call.b))
    if call.gate != "log":
        rate, a = _gate_terms(call)
        if call.gate == "softplus":
            found["g"] = grads.g * -rate * _sigmoid(a)
            grad_rate = _product(grads.g, -rate * _softplus(a))
        else:
            found["g"] = grads.g * call.lower_bound * rate * _sigmoid_slope(rate * a)
            grad_rate = _product(found["g"], a)
        # Padding may hold anything.
        found["g"], grad_rate = (x.where(grads.g != 0, 0) for x in (found["g"], grad_rate))
        found["dt_bias"] = _over_tokens(found["g"])
        found["A_log"] = tree_sum(_over_tokens(grad_rate))
    return found


def widened(call: Call, x: Tensor) -> Tensor:
    return (x if x.ndim == 4 else x[..., None]).to(state_dtype(call.q.dtype)).contiguous()


def exp(x: Tensor) -> Tensor:
    return x.exp() if x.dtype == torch.float64 else exp2(x * LOG2E)


def _norm(x: Tensor) -> Tensor:
    square = tree_sum(x * x)[..., None] + NORM_EPSILON
    return square.sqrt() if x.dtype == torch.float64 else sqrt(square)


def _gate_terms(call: Call) -> tuple[Tensor, Tensor]:
    """`exp(A_log)` and `g + dt_bias`."""
    a = widened(call, call.g)
    rate = a.new_ones(()) if call.A_log is None else exp(call.A_log.to(a.dtype))[:, None]
    return rate, a if call.dt_bias is None else a + call.dt_bias.to(a.dtype).view(a.shape[2:])


def _softplus(x: Tensor) -> Tensor:
    small = exp(-x.abs())
    if x.dtype == torch.float64:
        return x.clamp(min=0) + small.log1p()
    return x.clamp(min=0) + torch.where(small < 2.0**-24, small, log(small.double() + 1).float())


def _sigmoid(x: Tensor) -> Tensor:
    return divide(1.0, 1 + exp(-x))


def _sigmoid_slope(x: Tensor) -> Tensor:
    return _sigmoid(x) * _sigmoid(-x)


def _product(grad: Tensor, x: Tensor) -> Tensor:
    """0 where the gradient is, even if x is infinite."""
    return (grad * x).where(grad != 0, 0)


def _over_tokens(x: Tensor) -> Tensor:
    return tree_sum(x.flatten(0, 1).permute(1, 2, 0))
