"""The contract for any device: each product and each sum is rounded to float32, k ascending."""

from itertools import pairwise

from torch import Tensor

from samebits.matmul.calls import Grads, Linear, LinearGrad, Product, as_matrix, input_gradient_call
from samebits.matmul.ordered_sum import multiply


def linear(call: Linear, out: Product) -> None:
    x, result = as_matrix(call.x), as_matrix(out.result)
    if call.offsets is None:
        multiply(x, call.weight, call.bias, result)
        return
    result.zero_()
    for expert, rows in enumerate(_groups(call.offsets, len(x))):
        bias = None if call.bias is None else call.bias[expert]
        multiply(x[rows], call.weight[expert], bias, result[rows])


def linear_backward(call: LinearGrad, out: Grads) -> None:
    if out.grad_x is not None:
        linear(input_gradient_call(call), Product(out.grad_x))
    upstream = as_matrix(call.upstream)
    if call.x is not None and out.grad_weight is not None:
        _sum_over_rows(upstream, as_matrix(call.x), call.offsets, out.grad_weight)
    if out.grad_bias is not None:
        ones = upstream.new_ones(len(upstream), 1)
        _sum_over_rows(upstream, ones, call.offsets, out.grad_bias[..., None])


def _sum_over_rows(a: Tensor, b: Tensor, offsets: Tensor | None, out: Tensor) -> None:
    """`a.T @ b`, or that of each group."""
    if not out.is_contiguous():  # a transposed weight's gradient
        a, b, out = b, a, out.mT
    if offsets is None:
        multiply(a.T, b.T, None, out)
        return
    for rows, target in zip(_groups(offsets, len(a)), out, strict=True):
        multiply(a[rows].T, b[rows].T, None, target)


def _groups(offsets: Tensor, rows: int) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(offsets.clamp(0, rows).tolist())]
