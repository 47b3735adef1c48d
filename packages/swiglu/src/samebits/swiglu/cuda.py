"""The CUDA backend: hands pointers and sizes to the kernels in csrc/."""

import importlib

from samebits.core.cuda import DTYPE_CODES, pointer, rows_struct, stream_struct
from samebits.core.layout import as_rows
from samebits.swiglu.calls import Activate, ActivateGrad, Activation, Grads

_C = importlib.import_module("samebits.swiglu._C")


def activate(call: Activate, out: Activation) -> None:
    gate, up = call.gate, call.up
    elements = gate.numel()
    if elements == 0:
        return
    result, options, stream = out.result.data_ptr(), call[2:], stream_struct(gate)
    if gate.is_contiguous() and (up is None or up.is_contiguous()):
        width = gate.size(-1) if call.packed else elements
        dtype = DTYPE_CODES[gate.dtype]
        _C.activate_contiguous(
            gate.data_ptr(), pointer(up), dtype, elements, width, result, options, stream
        )
    else:
        gates, ups = as_rows(gate), None if up is None else as_rows(up)
        _C.activate(rows_struct(gates), rows_struct(ups), result, options, stream)


def activate_backward(call: ActivateGrad, out: Grads) -> None:
    if call.gate.numel() == 0:
        return
    inputs = [None if tensor is None else as_rows(tensor) for tensor in call[:3]]
    _C.activate_backward(
        *map(rows_struct, inputs), tuple(map(pointer, out)), call[5:], stream_struct(call.gate)
    )
