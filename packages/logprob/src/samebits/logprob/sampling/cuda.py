"""The CUDA backend: hands tensors and sizes to the kernels in csrc/sampling."""

import importlib

import torch
from torch import Tensor

from samebits.core.cuda import Fields, launch, rows_fields
from samebits.core.layout import as_rows
from samebits.logprob.contract import GROUP
from samebits.logprob.sampling.calls import Draw, Drawn

_C = importlib.import_module("samebits.logprob.sampling._C")


def draw(call: Draw, out: Drawn) -> None:
    if call.logits.numel() == 0:
        return
    logits = as_rows(call.logits)
    groups = logits.rows * -(-logits.width // GROUP)
    launch(
        _C.draw,
        call.logits,
        logits=rows_fields(logits),
        options={
            "seed": _integers(call.seeds, 0),
            "position": _integers(call.positions, call.position),
            "top_k": _integers(call.top_ks, call.top_k),
            "temperature": {"values": call.temperatures, "number": call.temperature},
            "top_p": {"values": call.top_ps, "number": call.top_p},
            "min_p": {"values": call.min_ps, "number": call.min_p},
        },
        workspace={
            "groups": out.tokens.new_empty(groups),
            "ids": out.tokens.new_empty(groups, dtype=torch.int32) if call.filtered else None,
        },
        out=out._asdict(),
    )


def _integers(values: Tensor | None, number: int) -> Fields:
    is_int64 = values is not None and values.itemsize == 8
    return {"values": values, "is_int64": is_int64, "number": number}
