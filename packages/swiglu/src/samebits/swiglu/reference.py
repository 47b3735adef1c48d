"""The contract in PyTorch, for any device."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import row_batches
from samebits.core.numerics import LOWEST_SIGMOID_ARGUMENT, f32
from samebits.core.numerics.sigmoid import Sigmoid
from samebits.swiglu import contract
from samebits.swiglu.calls import Activate, ActivateGrad, Activation, Grads

Call = Activate | ActivateGrad


class _Options(NamedTuple):
    """All that a factor depends on, beside its input."""

    rounding: torch.dtype  # of each step: float32, unless the call copies eager PyTorch's
    eager: bool
    alpha: float
    up_offset: float
    limit: float
    limit_after_silu: bool

    def rounded(self, x: Tensor) -> Tensor:
        return x.to(self.rounding).float()


class _Factor(NamedTuple):
    """The result is the product of two factors, one from the gate and one from up."""

    value: Tensor
    slope: Tensor | None = None  # the gate's, for backward
    clamped: Tensor | None = None  # for backward, if there is a limit

    def unless_clamped(self, grad: Tensor) -> Tensor:
        return grad if self.clamped is None else grad.masked_fill(self.clamped, 0.0)


def activate(call: Activate, out: Activation) -> None:
    options = _options(call)
    for rows, gate, up in _batches(call):
        result = _gate_factor(options, gate, backward=False).value
        if up is not None:
            result = result * _up_factor(options, up, backward=False).value
        out.result.view(-1, result.shape[1])[rows] = result


def activate_backward(call: ActivateGrad, out: Grads) -> None:
    options, upstreams = _options(call), call.upstream.contiguous()
    for rows, gate, up in _batches(call):
        upstream = upstreams.view(-1, gate.shape[1])[rows].float()
        gate_factor = _gate_factor(options, gate, backward=True)
        slope = gate_factor.slope
        assert slope is not None
        gate_target, up_target = _columns(call, *out)
        if up is None:
            grad_gate = upstream * slope
        else:
            up_factor = _up_factor(options, up, backward=True)
            product = options.rounded(upstream * up_factor.value)
            grad_gate = product * slope
            # Where the first product overflows, the other order is finite if the exact value is.
            if not (product.is_cpu and product.sum().isfinite()):
                other_order = upstream * slope * up_factor.value
                grad_gate = torch.where(product.isinf(), other_order, grad_gate)
            if up_target is not None:
                up_target[rows] = up_factor.unless_clamped(upstream * gate_factor.value)
        if gate_target is not None:
            gate_target[rows] = gate_factor.unless_clamped(grad_gate)


def _gate_factor(options: _Options, gate: Tensor, backward: bool) -> _Factor:
    if gate.itemsize == 4 or not gate.is_cpu:
        return _computed_gate_factor(options, gate.float(), backward)
    bits = gate.view(torch.uint16).int().flatten()
    tables = _every_gate_factor(options, gate.dtype)
    wanted = [table for table in tables if table is not None] if backward else [tables.value]
    return _Factor(*(table.index_select(0, bits).view(gate.shape) for table in wanted))


@lru_cache(maxsize=16)
def _every_gate_factor(options: _Options, dtype: torch.dtype) -> _Factor:
    """By the bits of a 16-bit gate. On a CPU, looking one up is ten times as fast."""
    gates = torch.arange(2**16, device="cpu").to(torch.uint16).view(dtype)
    return _computed_gate_factor(options, gates.float(), backward=True)


def _computed_gate_factor(options: _Options, gate: Tensor, backward: bool) -> _Factor:
    limit, alpha, rounded = options.limit, options.alpha, options.rounded
    gate_limit, silu_limit = (math.inf, limit) if options.limit_after_silu else (limit, math.inf)
    x = gate.clamp(contract.LOWEST_GATE, gate_limit)
    sigmoid = Sigmoid(rounded(x * alpha).clamp(min=LOWEST_SIGMOID_ARGUMENT))
    if options.eager and alpha != 1.0:  # such models call sigmoid, not silu
        value = rounded(x * rounded(sigmoid.times(torch.ones_like(x))))
    else:
        value = rounded(sigmoid.times(x))
    slope = sigmoid.slope() if backward else None
    if limit == math.inf:
        return _Factor(value, slope)
    clamped = (gate > gate_limit) | (value > silu_limit) if backward else None
    return _Factor(value.clamp(max=silu_limit), slope, clamped)


def _up_factor(options: _Options, up: Tensor, backward: bool) -> _Factor:
    value, clamped, limit = up.float(), None, options.limit
    if limit != math.inf:
        value, clamped = value.clamp(-limit, limit), value.abs() > limit if backward else None
    if options.up_offset:
        value = options.rounded(value + options.up_offset)
    return _Factor(value, clamped=clamped)


def _options(call: Call) -> _Options:
    rounding, limit = call.gate.dtype if call.eager else torch.float32, call.limit
    if limit != math.inf:
        limit = torch.tensor(limit, dtype=torch.float32, device="cpu").to(rounding).item()
    alpha, up_offset = f32(call.alpha), f32(call.up_offset)
    return _Options(rounding, call.eager, alpha, up_offset, limit, call.limit_after_silu)


def _batches(call: Call) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Some rows' numbers at a time, with their gates and ups."""
    if call.gate.numel() == 0:
        return
    gate, up = _columns(call, call.gate, call.up)
    assert gate is not None
    for rows, _ in row_batches(gate):
        yield rows, gate[rows], None if up is None else up[rows]


def _columns(call: Call, gate: Tensor | None, up: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gate and up parts of the inputs or their gradients, in two dimensions."""
    if gate is None or not call.packed:
        return tuple(None if each is None else each.reshape(-1, 1) for each in (gate, up))
    if call.interleaved:
        return gate.reshape(-1, 2).chunk(2, 1)
    return gate.reshape(-1, gate.shape[-1]).chunk(2, 1)
