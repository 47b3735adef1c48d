"""The CUDA backend: hands tensors and sizes to the kernels in csrc/rotary."""

import importlib

from torch import Tensor

from samebits.attention.rotary.calls import Rotate, Rotated, Write, Written, as_tokens, table_rows
from samebits.core.cuda import DTYPE_CODES, Fields, launch, rows_fields

_C = importlib.import_module("samebits.attention.rotary._C")


def rope(call: Rotate, out: Rotated, inverse: bool = False) -> None:
    if call.x.numel() == 0:
        return
    rotation = {
        "x": _tokens_fields(call.x),
        "cos": rows_fields(table_rows(call.cos, call.x)),
        "sin": rows_fields(table_rows(call.sin, call.x)),
        "result": out.result,
        "interleaved": call.interleaved,
        "inverse": inverse,
    }
    launch(_C.rope, call.x, rotation=rotation)


def rope_backward(call: Rotate, out: Rotated) -> None:
    rope(call, out, inverse=True)


def write_kv(call: Write, out: Written) -> None:
    if call.k.numel() == 0:
        return
    write = {
        "k": _tokens_fields(call.k),
        "v": _tokens_fields(call.v),
        "key_pages": _pool_fields(call.key_pages),
        "value_pages": _pool_fields(call.value_pages),
        "pages": call.key_pages.shape[0],
        "page_size": call.key_pages.shape[1],
        "slots": call.slots,
        "slots_dtype": DTYPE_CODES[call.slots.dtype],
    }
    launch(_C.write_kv, call.k, write=write)


def _tokens_fields(x: Tensor) -> Fields:
    first_heads, head_stride = as_tokens(x)
    return {
        "first_heads": rows_fields(first_heads),
        "heads": x.shape[-2],
        "head_stride": head_stride,
    }


def _pool_fields(pool: Tensor) -> Fields:
    page, row, head, _ = pool.stride()
    return {"data": pool, "page_stride": page, "row_stride": row, "head_stride": head}
