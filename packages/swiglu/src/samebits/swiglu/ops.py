"""The public functions and their gradient."""

from typing import Literal

import torch
from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    check_flag,
    check_tensor,
)
from samebits.core.fast_path import fast_path
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.core.outputs import check_out
from samebits.swiglu.calls import (
    Activate,
    ActivateGrad,
    Activation,
    allocate_activation,
    allocate_grads,
    result_layout,
)
from samebits.swiglu.checks import check_packed, check_pair, checked_options, wants_float32
from samebits.swiglu.contract import SWIGLU


@fast_path
def silu(
    x: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The SiLU activation, `x * sigmoid(x)`, computed in float32. The result has x's shape.

    Args:
        x: any shape, in float32, bfloat16 or float16.
        out_dtype: `torch.float32` gives the unrounded result. None keeps the input's dtype.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the result. Such a call has no gradient.
    """
    check_tensor("x", x, FLOATS)
    return _run(_silu, Activate(x, None, False, False, wants_float32(out_dtype, x)), backend, out)


@fast_path
def swiglu(
    gate: Tensor,
    up: Tensor,
    *,
    rounding: Literal["once", "eager"] = "once",
    out_dtype: torch.dtype | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    limit: float | None = None,
    limit_after_silu: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The gated activation of an MLP, `silu(gate) * up`. The result has gate's shape.

    With all options it is `gate * sigmoid(alpha * gate) * (up + up_offset)`.

    Args:
        gate, up: of one shape, device and dtype: float32, bfloat16 or float16.
        rounding: "once" rounds only the result. "eager" also rounds each intermediate to the
            inputs' dtype, as a model written in plain PyTorch does.
        out_dtype: `torch.float32` leaves the last product unrounded. None keeps the inputs' dtype.
        alpha: scales the sigmoid's argument; gpt-oss has 1.702.
        up_offset: added to up after its clamp; gpt-oss has 1.
        limit: clamps gate from above, and up from both sides.
        limit_after_silu: clamp the activated gate in place of the gate.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the result. Such a call has no gradient.
    """
    check_pair(gate, up)
    options = checked_options(gate, out_dtype, rounding, alpha, up_offset, limit, limit_after_silu)
    return _run(_swiglu, Activate(gate, up, False, False, *options), backend, out)


@fast_path
def packed_swiglu(
    gate_up: Tensor,
    *,
    interleaved: bool = False,
    rounding: Literal["once", "eager"] = "once",
    out_dtype: torch.dtype | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    limit: float | None = None,
    limit_after_silu: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`swiglu` of one `[..., 2D]` tensor that holds both gate and up, with no copy.

    The result is `[..., D]`. The options not listed here are those of `swiglu`.

    Args:
        gate_up: the gates in the first half of each row, and the ups in the second.
        interleaved: the gates are the even columns instead, and the ups the odd ones.
    """
    check_packed(gate_up)
    options = checked_options(
        gate_up, out_dtype, rounding, alpha, up_offset, limit, limit_after_silu
    )
    call = Activate(gate_up, None, True, check_flag("interleaved", interleaved), *options)
    return _run(_packed_swiglu, call, backend, out)


def _run(
    op: Op[Activate, Activation], call: Activate, backend: str | None, out: Tensor | None
) -> Tensor:
    # Told by an attribute, since importing DTensor takes long and some builds of torch lack it.
    if hasattr(call.gate, "device_mesh") or hasattr(call.up, "device_mesh"):
        from samebits.swiglu.sharded import run_on_shards

        if out is not None:
            raise TypeError("out can't be given with DTensor inputs: pass their to_local()")
        return run_on_shards(op, call, backend)
    if out is None:
        return op(call, backend).result
    check_out(out, *result_layout(call), call.gate.device)
    return op(call, backend, (out,)).result


def _input_gradients(backward: Backward[Activate, Activation]) -> dict[str, Tensor | None]:
    call, upstream, needs = backward.call, backward.grads.result, backward.needs
    grads = backward.run(
        ActivateGrad(call.gate, call.up, upstream, "gate" in needs, "up" in needs, *call[2:])
    )
    return {"gate": grads.grad_gate, "up": grads.grad_up}


_ACTIVATE = Step("activate", allocate_activation)
_GRADIENT = Gradient(
    Step("activate_backward", allocate_grads), _input_gradients, saves=("gate", "up")
)
_silu = Op(SWIGLU, "silu", _ACTIVATE, _GRADIENT)
_swiglu = Op(SWIGLU, "swiglu", _ACTIVATE, _GRADIENT)
_packed_swiglu = Op(SWIGLU, "packed_swiglu", _ACTIVATE, _GRADIENT)
