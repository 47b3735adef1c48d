"""The contract in PyTorch, for any device."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import row_batches
from samebits.core.numerics import LOG2E, f32
from samebits.core.numerics.reference import fma
from samebits.swiglu import contract
from samebits.swiglu.calls import Activate, ActivateGrad, Activation, Grads

Call = Activate | ActivateGrad


def activate(call: Activate, out: Activation) -> None:
    for rows, gate, up in _batches(call):
        result = _gate_factor(call, gate)[0].value
        if up is not None:
            result = result * _up_factor(call, up).value
        out.result.view(-1, result.shape[1])[rows] = result


def activate_backward(call: ActivateGrad, out: Grads) -> None:
    upstreams = call.upstream.contiguous()
    for rows, gate, up in _batches(call):
        upstream = upstreams.view(-1, gate.shape[1])[rows].float()
        gate_factor, sigmoid = _gate_factor(call, gate)
        slope = sigmoid.slope()
        gate_target, up_target = _columns(call, *out)
        if up is None:
            grad_gate = upstream * slope
        else:
            up_factor = _up_factor(call, up)
            # Where the first product overflows, the other order is finite if the exact value is.
            product = _rounded(call, upstream * up_factor.value)
            grad_gate = torch.where(
                product.isinf(), upstream * slope * up_factor.value, product * slope
            )
            if up_target is not None:
                up_target[rows] = torch.where(up_factor.clamped, 0.0, upstream * gate_factor.value)
        if gate_target is not None:
            gate_target[rows] = torch.where(gate_factor.clamped, 0.0, grad_gate)


class _Sigmoid:
    """sigmoid(z) = 2^k / (2^k + p), where e^-z = p / 2^k."""

    def __init__(self, z: Tensor) -> None:
        shifted = fma(z, LOG2E, contract.LIFTED_ROUNDER)
        k = shifted - contract.LIFTED_ROUNDER
        r = fma(k, contract.LN2_LOW, fma(k, contract.LN2_HIGH, -z))
        c2, c3, c4, c5, c6 = contract.EXP_COEFFICIENTS
        p = fma(r, c6, c5)
        for coefficient in (c4, c3, c2, 1.0, 1.0):
            p = fma(p, r, coefficient)
        self.z, self.p = z, p
        self.lifted = (shifted.view(torch.int32) << 23).view(torch.float32)  # 2^(k + 64)
        self.denominator = fma(self.lifted, contract.UNLIFT, p)
        seed = (contract.RECIPROCAL_SEED - self.denominator.view(torch.int32)).view(torch.float32)
        error = fma(-self.denominator, seed, 1.0)
        self.reciprocal = fma(seed, fma(error, error, error), seed)  # good to 13 bits

    def times(self, x: Tensor) -> Tensor:
        """x * sigmoid(z)."""
        numerator = x * self.lifted
        rough = numerator * self.reciprocal
        quotient = fma(-fma(self.denominator, rough, -numerator), self.reciprocal, rough)
        return torch.where(self.z > contract.SATURATION, x, quotient * contract.UNLIFT)

    def slope(self) -> Tensor:
        """The derivative of z * sigmoid(z)."""
        fine = fma(self.reciprocal, fma(-self.denominator, self.reciprocal, 1.0), self.reciprocal)
        slope = self.lifted * fine * fma(self.z, self.p * fine, 1.0) * contract.UNLIFT
        return torch.where(self.z > contract.SATURATION, 1.0, slope)


class _Factor(NamedTuple):
    """The result is the product of two factors, one from the gate and one from up."""

    value: Tensor
    clamped: Tensor


def _gate_factor(call: Call, gate: Tensor) -> tuple[_Factor, _Sigmoid]:
    limit = _limit(call)
    gate_limit, silu_limit = (math.inf, limit) if call.limit_after_silu else (limit, math.inf)
    alpha = f32(call.alpha)
    x = gate.clamp(contract.LOWEST_GATE, gate_limit)
    sigmoid = _Sigmoid(_rounded(call, x * alpha).clamp(min=contract.LOWEST_ARGUMENT))
    if call.eager and alpha != 1.0:  # such models call sigmoid, not silu
        value = _rounded(call, x * _rounded(call, sigmoid.times(torch.ones_like(x))))
    else:
        value = _rounded(call, sigmoid.times(x))
    return _Factor(value.clamp(max=silu_limit), (gate > gate_limit) | (value > silu_limit)), sigmoid


def _up_factor(call: Call, up: Tensor) -> _Factor:
    limit, offset = _limit(call), f32(call.up_offset)
    value = up.clamp(-limit, limit)
    return _Factor(_rounded(call, value + offset) if offset else value, up.abs() > limit)


def _limit(call: Call) -> float:
    return _rounded(call, torch.tensor(call.limit, dtype=torch.float32, device="cpu")).item()


def _rounded(call: Call, x: Tensor) -> Tensor:
    return x.to(call.gate.dtype).float() if call.eager else x


def _batches(call: Call) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Some rows' numbers at a time, with their gates and ups in float32."""
    if call.gate.numel() == 0:
        return
    gate, up = _columns(call, call.gate, call.up)
    assert gate is not None
    for rows, _ in row_batches(gate):
        yield rows, gate[rows].float(), None if up is None else up[rows].float()


def _columns(call: Call, gate: Tensor | None, up: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gate and up parts of the inputs or their gradients, in two dimensions."""
    if gate is None or not call.packed:
        return tuple(None if each is None else each.reshape(-1, 1) for each in (gate, up))
    if call.interleaved:
        return gate.reshape(-1, 2).chunk(2, 1)
    return gate.reshape(-1, gate.shape[-1]).chunk(2, 1)
