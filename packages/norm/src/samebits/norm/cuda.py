"""The CUDA backend: hands tensors and sizes to the kernels in csrc/."""

import importlib

from torch import Tensor

from samebits.core.cuda import DTYPE_CODES, Fields, launch, rows_fields
from samebits.core.layout import as_rows
from samebits.norm.calls import Gradients, Normalize, Normalized, NormalizeGrad, eager_dtypes
from samebits.norm.plan import FoldGrid, fill_gradients_without_rows, shared_memory, why_too_large

_C = importlib.import_module("samebits.norm._C")


def unsupported(call: Normalize | NormalizeGrad) -> str | None:
    """Backward keeps the weight and each running sum in shared memory, as float32."""
    has_bias = (call.bias if isinstance(call, Normalize) else call.bias_dtype) is not None
    columns = -(-call.x.shape[-1] // 1024) * 1024  # whole warps
    needed, limit = 512 + (8 + 4 * has_bias) * columns, shared_memory(call.x.get_device())
    too_little = f"backward needs {needed} bytes of shared memory, and this GPU has {limit}"
    return why_too_large(call) or (too_little if needed > limit else None)


def normalize(call: Normalize, out: Normalized) -> None:
    if call.x.numel() == 0:
        return
    views = {"x": call.x, "residual": call.residual, "gate": call.gate}
    fields, aligned = _inputs(call, views, weight=call.weight, bias=call.bias)
    fields |= {"eps": call.eps, "y": _dense(out.y), "total": _dense(out.total), "stats": out.stats}
    launch(_C.normalize, call.x, call=fields, aligned=aligned)


def normalize_backward(call: NormalizeGrad, out: Gradients) -> None:
    if call.x.numel() == 0:
        return fill_gradients_without_rows(out)
    views = {"x": call.x, "gate": call.gate, "grad_y": call.grad_y, "grad_total": call.grad_total}
    fields, aligned = _inputs(call, views, weight=call.weight)
    grid = FoldGrid(call.x)
    fields |= {
        "stats": call.stats.contiguous(),
        "grad_x": _dense(out.x),
        "narrow_grad_x": _dense(out.narrow_x),
        "grad_gate": _dense(out.gate),
        "grad_weight": _dense(out.weight),
        "grad_bias": _dense(out.bias),
        "folds": grid.folds,
        "folds_per_block": grid.folds_per_block,
        "weight_partials": grid.partials_of(out.weight),
        "bias_partials": grid.partials_of(out.bias),
    }
    launch(_C.normalize_backward, call.x, call=fields, aligned=aligned)


def _inputs(
    call: Normalize | NormalizeGrad, views: dict[str, Tensor | None], **vectors: Tensor | None
) -> tuple[Fields, bool]:
    """The fields for these `[..., H]` and `[H]` inputs and the options, and their alignment."""
    rows = {name: as_rows(x) for name, x in (views | vectors).items() if x is not None}
    before, after = eager_dtypes(call)
    fields: Fields = dict.fromkeys(views | vectors)
    fields |= {
        name: rows_fields(x) if name in views else _dense(x.tensor) for name, x in rows.items()
    }
    fields["options"] = {
        "centred": call.centred,
        "sigmoid": call.sigmoid,
        "before": DTYPE_CODES[before],
        "after": DTYPE_CODES[after],
        "weight_dtype": DTYPE_CODES[call.weight_dtype],
        "weight_offset": call.weight_offset,
    }
    return fields, call.x.shape[-1] % 8 == 0 and all(x.aligned for x in rows.values())


def _dense(tensor: Tensor | None) -> Fields | None:
    return None if tensor is None else {"data": tensor, "dtype": DTYPE_CODES[tensor.dtype]}
