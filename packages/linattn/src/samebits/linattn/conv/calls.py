"""What every backend implements: `convolve(call, out)` and `convolve_backward(call, out)`."""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import contiguous_like
from samebits.linattn.conv.contract import GRADIENT_TILE, MOST_TAPS


class Convolve(NamedTuple):
    x: Tensor  # [B, T, C], or [T, C] with cu_seqlens
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor | None
    silu: bool
    state: Tensor | None
    slots: Tensor | None
    has_initial_state: Tensor | None
    validate: bool


class Convolved(NamedTuple):
    output: Tensor


class ConvolveGrad(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor | None
    silu: bool
    upstream: Tensor
    wants_x: bool
    wants_weight: bool
    wants_bias: bool


class Grads(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


Call = Convolve | ConvolveGrad


def allocate_convolved(call: Convolve, *given: Tensor) -> Convolved:
    return Convolved(*given) if given else Convolved(contiguous_like(call.x))


def allocate_grads(call: ConvolveGrad) -> Grads:
    return Grads(
        contiguous_like(call.x) if call.wants_x else None,
        contiguous_like(call.weight) if call.wants_weight else None,
        contiguous_like(call.bias) if call.wants_bias and call.bias is not None else None,
    )


def allocate_partial_sums(call: ConvolveGrad) -> Tensor | None:
    """The kernels' scratch: for each tile, the weight's gradient by lag and then the bias's."""
    if not (call.wants_weight or call.wants_bias):
        return None
    batch, length, channels = sizes_of(call)
    shape = batch * -(-length // GRADIENT_TILE), MOST_TAPS + 1, channels
    return call.x.new_empty(shape, dtype=torch.float32)


def sizes_of(call: Call) -> tuple[int, int, int]:
    """B, T and C."""
    return call.x.shape[0] if call.x.ndim == 3 else 1, call.x.shape[-2], call.x.shape[-1]


def sequence_count(call: Call) -> int:
    return call.x.shape[0] if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1


def token_strides(tokens: Tensor) -> tuple[Tensor, int, int]:
    """The tokens with a last stride of 1, and their strides along B and T."""
    if tokens.stride(-1) != 1 and tokens.shape[-1] > 1:
        tokens = tokens.contiguous()
    sizes, strides = (1, *tokens.shape)[-3:], (0, *tokens.stride())[-3:]
    return tokens, strides[0] if sizes[0] > 1 else 0, strides[1] if sizes[1] > 1 else 0


def finished_if_empty(call: Call, out: Convolved | Grads) -> bool:
    """With no tokens, gradients are zeros. A state may still have to be cleared."""
    if call.x.numel() or (isinstance(call, Convolve) and _may_clear_state(call)):
        return False
    for tensor in out:
        if tensor is not None:
            tensor.zero_()
    return True


def _may_clear_state(call: Convolve) -> bool:
    return call.has_initial_state is not None and sequence_count(call) > 0
