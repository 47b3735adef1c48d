"""One projection to values and gates, with their SwiGLU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from samebits.core.patching import computes
from samebits.models.parts.part import Part, count_inputs, in_order
from samebits.swiglu import swiglu

_ROWS, _WIDTH = 64, 8  # of the probe


def gated_projection_part(module: nn.Module) -> Part | None:
    if module._modules.keys() != {"proj", "activation"} or count_inputs(module) != 1:
        return None
    is_swiglu = computes(module, _formula, [(_ROWS, _WIDTH)], stubs={"proj": (_ROWS, 2 * _WIDTH)})
    return Part(_gated_projection, {}) if is_swiglu else None


def _formula(module: Any, x: Tensor) -> Tensor:
    up, gate = module.proj(x).chunk(2, -1)
    return functional.silu(gate) * up


def _gated_projection(module: Any, *args: Any, dtype: torch.dtype | None, **kwargs: Any) -> Tensor:
    up, gate = module.proj(*in_order(module, args, kwargs)).chunk(2, -1)
    return swiglu(gate, up)
