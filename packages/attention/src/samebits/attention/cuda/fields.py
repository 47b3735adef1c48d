"""The structs of csrc/attention.h."""

from torch import Tensor

from samebits.attention.calls import Attention, AttentionGrad, count_key_rows, count_sequences
from samebits.core.cuda import DTYPE_CODES, Fields

_VECTOR = 8  # elements in 16 bytes


def aligned(x: Tensor) -> Tensor:
    """x, or a copy if TMA can't read it."""
    strides = [stride for size, stride in zip(x.shape[:3], x.stride(), strict=False) if size > 1]
    if x.data_ptr() % 16 == 0 and all(stride % _VECTOR == 0 for stride in strides):
        return x
    return x.new_empty(x.shape).copy_(x)


def heads_fields(x: Tensor) -> Fields:
    """x is `aligned`. A dimension of one element may have any stride, so it gets a valid one."""
    batch, row, head = (x.stride(at) if x.shape[at] > 1 else x.shape[3] for at in range(3))
    return {"data": x, "batch_stride": batch, "row_stride": row, "head_stride": head}


def indices_fields(x: Tensor | None) -> Fields | None:
    if x is None:
        return None
    return {"data": x, "dtype": DTYPE_CODES[x.dtype], "stride": x.stride(0)}


def problem_fields(call: Attention | AttentionGrad) -> Fields:
    _, query_rows, heads, head_size = call.q.shape
    return {
        "q": heads_fields(aligned(call.q)),
        "k": heads_fields(aligned(call.k)),
        "v": heads_fields(aligned(call.v)),
        "dtype": DTYPE_CODES[call.q.dtype],
        "heads": heads,
        "kv_heads": call.k.shape[2],
        "head_size": head_size,
        "sequences": {
            "count": count_sequences(call),
            "packed": call.packed,
            "query_rows": query_rows,
            "key_rows": count_key_rows(call),
            "query_starts": indices_fields(call.query_starts),
            "query_ends": indices_fields(call.query_ends),
            "key_starts": indices_fields(call.key_starts),
            "key_ends": indices_fields(call.key_ends),
        },
        "causal": call.causal,
        "window": min(call.window or 0, count_key_rows(call)),
        "scale": call.scale,
        "softcap": call.softcap or 0.0,
        "sinks": call.sinks,
        "sinks_dtype": DTYPE_CODES[(call.q if call.sinks is None else call.sinks).dtype],
    }
