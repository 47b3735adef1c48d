"""The CUDA backend: hands tensors and sizes to the kernels in csrc/."""

import importlib

from torch import Tensor

from samebits.core.cuda import Fields, launch, rows_fields
from samebits.core.layout import as_rows
from samebits.swiglu.calls import Activate, ActivateGrad, Activation, Grads

_C = importlib.import_module("samebits.swiglu._C")


def activate(call: Activate, out: Activation) -> None:
    if call.gate.numel() == 0:
        return
    launch(
        _C.activate,
        call.gate,
        gate=_rows(call.gate),
        up=_rows(call.up),
        result=out.result,
        options=_options(call),
    )


def activate_backward(call: ActivateGrad, out: Grads) -> None:
    if call.gate.numel() == 0:
        return
    launch(
        _C.activate_backward,
        call.gate,
        gate=_rows(call.gate),
        up=_rows(call.up),
        upstream=_rows(call.upstream),
        grads={"gate": out.grad_gate, "up": out.grad_up},
        options=_options(call),
    )


def _rows(tensor: Tensor | None) -> Fields | None:
    return None if tensor is None else rows_fields(as_rows(tensor))


def _options(call: Activate | ActivateGrad) -> Fields:
    return {
        "packed": call.packed,
        "interleaved": call.interleaved,
        "float32_result": call.float32_result,
        "eager": call.eager,
        "alpha": call.alpha,
        "up_offset": call.up_offset,
        "limit": call.limit,
        "limit_after_silu": call.limit_after_silu,
    }
