"""The public function and its gradient."""

from typing import Literal

from torch import Tensor

from samebits.core.fast_path import fast_path
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.core.outputs import check_out
from samebits.linattn.conv.calls import (
    Convolve,
    Convolved,
    ConvolveGrad,
    Grads,
    allocate_convolved,
    allocate_grads,
)
from samebits.linattn.conv.checks import check_values, checked_call
from samebits.linattn.conv.contract import CONV


@fast_path
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu", "swish"] | None = "silu",
    cu_seqlens: Tensor | None = None,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    validate: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A depthwise causal convolution along each sequence, in float32. The result is like x.

    Args:
        x: `[B, T, C]`, in float32, bfloat16 or float16.
        weight: `[C, W]`, with W from 2 to 4, in x's dtype or float32. The last tap is the token's.
        bias: `[C]`, in the weight's dtype.
        activation: None applies none. "swish" is another name for SiLU.
        cu_seqlens: `[N + 1]` offsets of sequences packed as `[1, T, C]` or `[T, C]`.
        state: `[slots, C, W - 1]` or `[slots, C, W]`, in x's dtype and with any strides. It holds
            each slot's last inputs, oldest first, and is updated in place. Such a call has no
            gradient.
        slots: `[N]`, each sequence's slot, or -1 for padding. By default sequence i has slot i.
        has_initial_state: `[N]` bools, false for a sequence that starts here, whatever its slot
            holds. By default all continue.
        validate: on a GPU, wait for it and raise for bad offsets or slots.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the result. Such a call has no gradient.
    """
    call = checked_call(
        x, weight, bias, activation, cu_seqlens, state, slots, has_initial_state, validate
    )
    op = _STATELESS if state is None else _STATEFUL
    if out is None:
        return op(call, backend).output
    check_out(out, x.shape, x.dtype, x.device)
    return op(call, backend, (out,)).output


def _input_gradients(backward: Backward[Convolve, Convolved]) -> dict[str, Tensor | None]:
    call, (x, weight, bias) = backward.call, (name in backward.needs for name in Grads._fields)
    return backward.run(ConvolveGrad(*call[:5], backward.grads.output, x, weight, bias))._asdict()


_GRADIENT = Gradient(
    Step("convolve_backward", allocate_grads),
    _input_gradients,
    saves=("x", "weight", "bias", "cu_seqlens"),
)
_STATELESS = Op(
    CONV, "causal_conv1d", Step("convolve", allocate_convolved, check_values), _GRADIENT
)
_STATEFUL = Op(
    CONV, "cached_causal_conv1d", Step("convolve", allocate_convolved, check_values, ("state",))
)
