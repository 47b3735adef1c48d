"""What every backend implements: `linear(call, out)` and `linear_backward(call, out)`.

Both serve `grouped_linear` too, whose calls have offsets. Any size may be 0. x, weight and upstream
come with the caller's strides and alignment, which must change no bit. A weight with a unit stride
in either of its last two dimensions is read where it lies. A backend writes every output element.

Group e is the rows `offsets[e]:offsets[e + 1]`. A row in no group is never summed, and its result
and input gradient are zeros. Nothing checks offsets on a GPU, so a kernel clamps a group's start to
[0, M] and its stop to [start, M].
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Linear(NamedTuple):
    x: Tensor  # [..., K]; with offsets [M, K]. In bfloat16, float16 or float32
    weight: Tensor  # [N, K]; with offsets [E, N, K]. In x's dtype
    bias: Tensor | None  # [N]; with offsets [E, N]. Contiguous, in x's dtype or float32
    offsets: Tensor | None  # [E + 1] with E above 0. Contiguous, in int32 or int64
    out_dtype: torch.dtype  # x's or float32


class Product(NamedTuple):
    result: Tensor  # [..., N], contiguous and 16-byte aligned


class LinearGrad(NamedTuple):
    upstream: Tensor  # [..., N], already rounded to the weight's dtype
    weight: Tensor
    x: Tensor | None  # None unless the weight's gradient is wanted
    offsets: Tensor | None
    wants_x: bool
    wants_bias: bool


class Grads(NamedTuple):
    grad_x: Tensor | None  # contiguous
    grad_weight: Tensor | None  # contiguous, or its `.mT` is if the weight `is_transposed`
    grad_bias: Tensor | None  # contiguous float32, which autograd rounds to the bias's dtype


def is_transposed(weight: Tensor) -> bool:
    """Whether it is stored as `[..., K, N]`."""
    return weight.stride(-1) != 1 and weight.stride(-2) == 1


def as_matrix(tensor: Tensor) -> Tensor:
    """`[rows, width]`. It is a copy if no one stride reaches every row."""
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def input_gradient_call(call: LinearGrad) -> Linear:
    """The forward call whose result is `grad_x`."""
    return Linear(call.upstream, call.weight.mT, None, call.offsets, call.weight.dtype)


def result_shape(call: Linear) -> tuple[int, ...]:
    return (*call.x.shape[:-1], call.weight.shape[-2])


def allocate_product(call: Linear, *given: Tensor) -> Product:
    if given:
        return Product(*given)
    return Product(call.x.new_empty(result_shape(call), dtype=call.out_dtype))


def allocate_grads(call: LinearGrad) -> Grads:
    weight = call.weight
    *experts, n, k = weight.shape
    grad_weight = None
    if call.x is not None:
        # Laid out like the weight, or autograd would copy it into that layout.
        strides = (1, n) if is_transposed(weight) else (k, 1)
        grad_weight = weight.new_empty_strided(weight.shape, (n * k, *strides)[-weight.ndim :])
    return Grads(
        weight.new_empty((*call.upstream.shape[:-1], k)) if call.wants_x else None,
        grad_weight,
        weight.new_empty((*experts, n), dtype=torch.float32) if call.wants_bias else None,
    )
