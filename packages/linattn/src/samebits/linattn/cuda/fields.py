"""What the kernels accept, and each struct of csrc/linattn.h as a dict."""

import importlib
from typing import overload

import torch
from torch import Tensor

from samebits.core.cuda import DTYPE_CODES, Fields
from samebits.core.layout import VECTOR_BYTES, starts_rows_on_vectors
from samebits.linattn.calls import Call, most_chunks, sequence_count, state_shape

_C = importlib.import_module("samebits.linattn._C")

_GDN, _KDA, _GDN2 = range(3)
_GATE_KINDS = {"log": 0, "softplus": 1, "sigmoid": 2}
_DTYPES = (torch.bfloat16, torch.float16)
_VECTOR = VECTOR_BYTES // 2


def unsupported(call: Call) -> str | None:
    if call.q.dtype not in _DTYPES:
        return f"q must be bfloat16 or float16, got {call.q.dtype}"
    key_dim, value_dim = call.k.shape[3], call.v.shape[3]
    if max(key_dim, value_dim) > _C.MAX_HEAD_DIM or (key_dim | value_dim) % _VECTOR:
        return (
            f"K and V must be multiples of {_VECTOR} and at most {_C.MAX_HEAD_DIM}, "
            f"got {key_dim} and {value_dim}"
        )
    return None


def call_fields(call: Call) -> Fields:
    batch, tokens, key_heads, key_dim = call.k.shape
    _, _, heads, value_dim = call.v.shape
    offsets = call.cu_seqlens
    rule = _GDN2 if call.w is not None else _KDA if call.g.ndim == 4 else _GDN
    return {
        "rule": rule,
        "sizes": {
            "batch": batch,
            "tokens": tokens,
            "sequences": sequence_count(call),
            "key_heads": key_heads,
            "heads": heads,
            "key_dim": key_dim,
            "value_dim": value_dim,
        },
        "q": rows_fields(call.q),
        "k": rows_fields(call.k),
        "v": rows_fields(call.v),
        "g": token_fields(call.g) if rule == _GDN else rows_fields(call.g),
        "b": rows_fields(call.b) if rule == _GDN2 else token_fields(call.b),
        "w": rows_fields(call.w),
        "offsets": array_fields(offsets),
        "malformed": None if offsets is None else offsets.new_empty(1, dtype=torch.int32),
        "gate": {
            "kind": _GATE_KINDS[call.gate],
            "lower_bound": call.lower_bound,
            "log_rate": array_fields(call.A_log),
            "bias": array_fields(aligned(call.dt_bias)),
        },
        "scale": call.scale,
        "normalize": call.normalize,
        "beta_range": call.beta_range,
    }


def scan_fields(
    state_in: Tensor | None, state_out: Tensor | None, rows: Fields | None, output: Tensor | None
) -> Fields:
    return {
        "state_in": state_in,
        "state_in_stride": 0 if state_in is None else state_in.stride(0),
        "state_out": state_out,
        "input": rows,
        "output": token_fields(output),
        "saved": None,
        "checkpoints": None,
        "prepared": None,
    }


@overload
def aligned(x: Tensor) -> Tensor: ...
@overload
def aligned(x: None) -> None: ...
def aligned(x: Tensor | None) -> Tensor | None:
    """The tensor, or a copy if its rows can't be read as whole vectors."""
    if x is None or (x.data_ptr() % VECTOR_BYTES == 0 and x.is_contiguous()):
        return x
    return x if starts_rows_on_vectors(x) else x.clone(memory_format=torch.contiguous_format)


def as_states(x: Tensor | None) -> Tensor | None:
    return aligned(x if x is None or x.dtype == torch.float32 else x.float())


def new_per_chunk(call: Call, width: int) -> Tensor:
    heads, value_dim, _ = state_shape(call)
    return call.k.new_empty((most_chunks(call), heads, value_dim, width))


def rows_fields(x: Tensor | None) -> Fields | None:
    return token_fields(aligned(x))


def token_fields(x: Tensor | None) -> Fields | None:
    if x is None:
        return None
    strides, size = x.stride(), x.itemsize
    return {
        "data": x,
        "dtype": DTYPE_CODES[x.dtype],
        "item_bytes": size,
        "batch_bytes": strides[0] * size,
        "token_bytes": strides[1] * size,
        "head_bytes": strides[2] * size,
    }


def array_fields(x: Tensor | None) -> Fields | None:
    return None if x is None else {"data": x, "dtype": DTYPE_CODES[x.dtype]}
