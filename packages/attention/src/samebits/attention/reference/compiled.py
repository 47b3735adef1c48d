"""Calls csrc/cpu, where it was built."""

import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from samebits.attention.calls import Attended, Attention, AttentionGrad, Grads
from samebits.attention.reference.sequences import Sequence
from samebits.attention.reference.tiles import scales, sink_logits
from samebits.core.cuda import DTYPE_CODES
from samebits.core.numerics import f32

_EXTENSION = "samebits.attention._cpu"
# `(attend, differentiate)` for each vector width that this CPU has, the widest first.
KERNELS: list[tuple[Any, Any]] = (
    importlib.import_module(_EXTENSION).kernels if importlib.util.find_spec(_EXTENSION) else []
)


def serves(call: Attention | AttentionGrad) -> bool:
    return bool(KERNELS) and call.q.is_cpu


def attend(call: Attention, sequences: list[Sequence], out: Attended) -> None:
    table = call.block_table
    KERNELS[0][0](
        {
            "problem": _problem_fields(call, out.lse),
            "result": _heads_fields(out.result),
            "sinks": None if call.sinks is None else sink_logits(call),
            "pages": None if table is None else _pages_fields(table, call.k),
        },
        sequences,
    )


def differentiate(
    call: AttentionGrad, sequences: list[Sequence], delta: Tensor, out: Grads
) -> None:
    KERNELS[0][1](
        {
            "problem": _problem_fields(call, call.lse),
            "upstream": _heads_fields(call.upstream),
            "delta": delta,
            "scale": f32(call.scale),
            "grad_q": _heads_fields(out.grad_q),
            "grad_k": _heads_fields(out.grad_k),
            "grad_v": _heads_fields(out.grad_v),
        },
        sequences,
    )


def _problem_fields(call: Attention | AttentionGrad, lse: Tensor) -> dict[str, Any]:
    _, query_rows, heads, head_size = call.q.shape
    inner_scale, outer_scale = scales(call)
    return {
        "q": _heads_fields(call.q),
        "k": _heads_fields(call.k),
        "v": _heads_fields(call.v),
        "lse": lse,
        "dtype": DTYPE_CODES[call.q.dtype],
        "query_rows": query_rows,
        "heads": heads,
        "kv_heads": call.k.shape[2],
        "head_size": head_size,
        "causal": call.causal,
        "window": call.window or 0,
        "inner_scale": inner_scale,
        "outer_scale": outer_scale,
        "threads": torch.get_num_threads(),
    }


def _heads_fields(x: Tensor) -> dict[str, Any]:
    batch, row, head, _ = x.stride()
    return {"data": x, "batch_stride": batch, "row_stride": row, "head_stride": head}


def _pages_fields(table: Tensor, pool: Tensor) -> dict[str, Any]:
    return {
        "table": table,
        "dtype": DTYPE_CODES[table.dtype],
        "stride": table.stride(0),
        "count": pool.shape[0],
        "size": pool.shape[1],
    }
