"""The CUDA backend: hands tensors and sizes to the kernels in csrc/conv/."""

import importlib

import torch
from torch import Tensor

from samebits.core.cuda import DTYPE_CODES, Fields, launch
from samebits.linattn.conv import calls
from samebits.linattn.conv.calls import Call, Convolve, Convolved, ConvolveGrad, Grads

_C = importlib.import_module("samebits.linattn.conv._C")


def convolve(call: Convolve, out: Convolved) -> None:
    if not calls.finished_if_empty(call, out):
        launch(_C.convolve, call.x, problem=_problem(call), state=_state(call), output=out.output)


def convolve_backward(call: ConvolveGrad, out: Grads) -> None:
    if not calls.finished_if_empty(call, out):
        launch(
            _C.convolve_backward,
            call.x,
            problem=_problem(call),
            upstream=_tokens(call.upstream),
            grads=out._asdict() | {"partial_sums": calls.allocate_partial_sums(call)},
        )


def _problem(call: Call) -> Fields:
    batch, length, channels = calls.sizes_of(call)
    return {
        "x": _tokens(call.x),
        "dtype": DTYPE_CODES[call.x.dtype],
        "batch": batch,
        "length": length,
        "channels": channels,
        "weight": call.weight,
        "bias": call.bias,
        "float32_weight": call.weight.dtype is torch.float32,
        "weight_stride": call.weight.stride(0),
        "tap_stride": call.weight.stride(1),
        "bias_stride": _stride(call.bias),
        "width": call.weight.shape[1],
        "silu": call.silu,
        "cu_seqlens": _integers(call.cu_seqlens),
        "sequences": calls.sequence_count(call),
    }


def _state(call: Convolve) -> Fields | None:
    if call.state is None:
        return None
    return {
        "data": call.state,
        "count": call.state.shape[0],
        "columns": call.state.shape[2],
        "slot_stride": call.state.stride(0),
        "channel_stride": call.state.stride(1),
        "column_stride": call.state.stride(2),
        "slots": _integers(call.slots),
        "has_initial_state": call.has_initial_state,
        "has_initial_state_stride": _stride(call.has_initial_state),
    }


def _tokens(tensor: Tensor) -> Fields:
    data, batch_stride, token_stride = calls.token_strides(tensor)
    return {"data": data, "batch_stride": batch_stride, "token_stride": token_stride}


def _integers(vector: Tensor | None) -> Fields | None:
    if vector is None:
        return None
    return {"data": vector, "stride": _stride(vector), "is_int64": vector.dtype is torch.int64}


def _stride(vector: Tensor | None) -> int:
    return 0 if vector is None else vector.stride(0)
