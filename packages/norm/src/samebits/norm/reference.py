"""The contract in PyTorch, for any device."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from samebits.core.numerics import LOWEST_SIGMOID_ARGUMENT, f32
from samebits.core.numerics.reference import divide, pairwise_sum, sqrt
from samebits.core.numerics.sigmoid import Sigmoid
from samebits.norm.calls import Gradients, Normalize, Normalized, NormalizeGrad, eager_dtypes
from samebits.norm.contract import fold_count, padded


def normalize(call: Normalize, out: Normalized) -> None:
    x, residual, gate, y, total = map(_rows, (call.x, call.residual, call.gate, out.y, out.total))
    assert x is not None
    assert y is not None
    weight, bias = _parameter(call, call.weight, call.weight_offset), _parameter(call, call.bias)
    for rows in _batches(x):
        if residual is not None and total is not None:
            values = torch.add(x[rows], residual[rows], out=total[rows])
        else:
            values = x[rows]
        values = values.to(torch.float32, copy=True)
        if call.centred:
            values -= (mean := _mean(values))
        rstd = divide(1.0, sqrt(_mean(values * values) + f32(call.eps)))
        values = _scaled(call, values.mul_(rstd), weight)
        if bias is not None:
            values = values.float().add_(bias)
        if gate is not None:
            values = _activation(call, gate[rows]).mul_(values)
        y[rows] = values
        if out.stats is not None:
            out.stats[rows] = torch.cat([rstd, mean], 1) if call.centred else rstd


def normalize_backward(call: NormalizeGrad, out: Gradients) -> None:
    x, gate, grad_y, grad_total = map(_rows, (call.x, call.gate, call.grad_y, call.grad_total))
    grad_x, grad_gate = _rows(out.x), _rows(out.gate)
    assert x is not None
    assert grad_y is not None
    assert grad_x is not None
    weight = _parameter(call, call.weight, call.weight_offset)
    weight_folds, bias_folds = _Folds(x, out.weight), _Folds(x, out.bias)
    for rows in _batches(x):
        rstd = call.stats[rows, :1]
        n = (x[rows].float() - call.stats[rows, 1:] if call.centred else x[rows].float()) * rstd
        g = grad_y[rows].float()
        if gate is not None and grad_gate is not None:
            grad_gate[rows] = (
                g * _scaled(call, n, weight) * _activation(call, gate[rows], slope=True)
            )
            g = (g * _activation(call, gate[rows])).to(eager_dtypes(call)[1]).float()
        bias_folds.add(rows, g)
        weight_folds.add(rows, g, n)
        if weight is not None:
            g = g * weight.float()
        along_n = n.mul_(_mean(g * n))
        grad = ((g - _mean(g) if call.centred else g) - along_n).mul_(rstd).to(x.dtype)
        torch.add(grad, 0.0 if grad_total is None else grad_total[rows], out=grad_x[rows])
    if out.narrow_x is not None:
        out.narrow_x.copy_(out.x)
    weight_folds.finish()
    bias_folds.finish()


def _activation(call: Normalize | NormalizeGrad, gate: Tensor, slope: bool = False) -> Tensor:
    """Its value or its slope. A CPU looks 16-bit gates up, which is several times as fast."""
    if not gate.is_cpu or gate.dtype is torch.float32:
        return _computed(gate, call.sigmoid, slope)
    bits = gate.view(torch.uint16).int().reshape(-1)
    return _table(gate.dtype, call.sigmoid, slope).index_select(0, bits).view(gate.shape)


@cache
def _table(dtype: torch.dtype, is_sigmoid: bool, slope: bool) -> Tensor:
    return _computed(torch.arange(2**16, device="cpu").short().view(dtype), is_sigmoid, slope)


def _computed(gate: Tensor, is_sigmoid: bool, slope: bool) -> Tensor:
    sigmoid = Sigmoid(z := gate.float().clamp(min=LOWEST_SIGMOID_ARGUMENT))
    if not is_sigmoid:
        return sigmoid.slope() if slope else sigmoid.times(z)
    value = sigmoid.times(torch.ones_like(z))
    return value * (1.0 - value) if slope else value


class _Folds:
    """The running sums of the weight's or the bias's gradient. With no target, it does nothing."""

    def __init__(self, x: Tensor, target: Tensor | None) -> None:
        self.target, self.count = target, fold_count(x.shape[1])
        used = 0 if target is None else max(1, min(len(x), self.count))
        self.sums = x.new_zeros((used, x.shape[1]), dtype=torch.float32)

    def add(self, rows: slice, terms: Tensor, factor: Tensor | None = None) -> None:
        if self.target is None:
            return
        first = rows.start % self.count  # batches and counts are powers of two, so none wraps
        for part in (terms if factor is None else terms * factor).split(self.count):
            self.sums[first : first + len(part)] += part

    def finish(self) -> None:
        if self.target is not None:
            self.target.copy_(pairwise_sum(self.sums.T))


def _mean(values: Tensor) -> Tensor:
    return divide(pairwise_sum(values).unsqueeze(1) + 0.0, values.shape[1])


def _parameter(
    call: Normalize | NormalizeGrad, vector: Tensor | None, offset: float = 0.0
) -> Tensor | None:
    if vector is None:
        return None
    if call.weight_dtype is not torch.float32:
        vector = vector.to(call.weight_dtype)
    return vector.float() + f32(offset) if f32(offset) else vector


def _scaled(call: Normalize | NormalizeGrad, n: Tensor, weight: Tensor | None) -> Tensor:
    """In the dtype of its last rounding."""
    before, after = eager_dtypes(call)
    n = n.to(before)
    if weight is not None:  # a product in 16 bits is the float32 one, rounded
        n = n * weight if before is after is weight.dtype else n.float() * weight.float()
    return n.to(after)


def _rows(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.reshape(-1, tensor.shape[-1])


def _batches(x: Tensor) -> Iterator[slice]:
    """A power of two of rows at a time: what a CPU's cache holds, or hides a GPU's launches."""
    batch = max(1, (2**18 if x.is_cpu else 2**25) // padded(x.shape[1]))
    return (slice(start, start + batch) for start in range(0, len(x), batch))
