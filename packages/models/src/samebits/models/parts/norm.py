"""RMSNorm, LayerNorm and the gated RMSNorm."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from samebits.core.patching import computes
from samebits.models.parts.part import Part, count_inputs, in_order, shapes_of_parameters
from samebits.models.precision import compute_dtype
from samebits.norm import add_rms_norm, gated_rms_norm, layer_norm, rms_norm

_ROWS, _WIDTH = (2, 32), 64  # of the probe; the width where a module doesn't fix one
_USUAL_EPS = (1e-5, 1e-6)  # some classes have one in their code


def norm_part(module: nn.Module) -> Part | None:
    shapes, inputs = shapes_of_parameters(module), count_inputs(module)
    widths = {*shapes.values()} or {tuple(getattr(module, "normalized_shape", (_WIDTH,)))}
    if module._modules or shapes.keys() - {"weight", "bias"} or inputs not in (1, 2):
        return None
    if len(widths) > 1 or len(width := widths.pop()) != 1 or (inputs == 2 and "bias" in shapes):
        return None
    for options in _candidates(module, gated=inputs == 2):
        formula = partial(_formula, **options)
        if computes(module, formula, [(*_ROWS, *width)] * inputs, parameters=shapes):
            return Part(_norm, options | {"has_bias": "bias" in shapes})
    return None


def _candidates(module: nn.Module, *, gated: bool) -> Iterator[dict[str, Any]]:
    own = [x for x in vars(module).values() if isinstance(x, float) and 0 < x < 0.1]
    kinds = ("silu", "sigmoid") if gated else ("rms", "layer")
    for eps, kind, offset in product(own or _USUAL_EPS, kinds, (0.0, 1.0)):
        yield {"kind": kind, "eps": eps, "weight_offset": offset}


def _formula(
    module: Any, x: Tensor, *gate: Tensor, kind: str, eps: float, weight_offset: float
) -> Tensor:
    y = x.float() - x.float().mean(-1, keepdim=True) if kind == "layer" else x.float()
    y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt()
    if (weight := getattr(module, "weight", None)) is not None:
        y = y * (weight.float() + weight_offset)
    if (bias := getattr(module, "bias", None)) is not None:
        y = y + bias.float()
    if gate:
        y = y * getattr(functional, kind)(gate[0].float())
    return y.to(x.dtype)


def _norm(
    module: Any,
    *args: Any,
    dtype: torch.dtype | None,
    kind: str,
    eps: float,
    weight_offset: float,
    has_bias: bool,
    residual: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """An engine may give a plain RMSNorm the `residual` to add first, and gets the sum too."""
    x, *gate = in_order(module, args, kwargs)
    weight = getattr(module, "weight", None)
    bias = module.bias if has_bias else None
    options: dict[str, Any] = {
        "eps": eps,
        "weight_offset": weight_offset,
        "weight_dtype": None if weight is None else compute_dtype(weight, dtype),
    }
    if residual is not None and kind == "rms":
        return add_rms_norm(x, residual, weight, **options)
    if kind == "rms":
        return rms_norm(x, weight, bias=bias, **options)
    if kind == "layer":
        return layer_norm(x, weight, bias, **options)
    options["activation"] = kind
    return gated_rms_norm(x, gate[0], weight, **options)
