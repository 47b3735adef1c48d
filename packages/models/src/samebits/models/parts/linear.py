"""Projections and embeddings."""

from typing import Any

import torch
from torch import Tensor, nn

from samebits.core.patching import isolated, stand_in
from samebits.matmul import linear
from samebits.models.parts.part import Part, in_order
from samebits.models.precision import compute_dtype, computing_in, is_autocast_to_another, rounded


def linear_part(module: nn.Module, *, is_head: bool) -> Part | None:
    """A head's logits stay in float32, as a trainer's fused head has them."""
    if type(module).forward is not nn.Linear.forward:
        return None
    return Part(_linear, {"out_dtype": torch.float32 if is_head else None})


def _linear(
    module: Any, input: Tensor, *, dtype: torch.dtype | None, out_dtype: torch.dtype | None
) -> Tensor:
    weight, bias = module.weight, module.bias
    if out_dtype is not None and dtype is not None and is_autocast_to_another(dtype, weight):
        with computing_in(dtype, weight.device):  # a head is outside the layers' own autocast
            return _linear(module, input, dtype=dtype, out_dtype=out_dtype)
    dtype = compute_dtype(weight, dtype)
    bias = None if bias is None else rounded(bias, dtype)
    return linear(rounded(input, dtype), rounded(weight, dtype), bias, out_dtype=out_dtype)


def embedding_part(module: nn.Module) -> Part | None:
    if not isinstance(module, nn.Embedding) or module.max_norm is not None:
        return None
    if type(module).forward is nn.Embedding.forward:
        return Part(_embedding, {"scaled": False})
    return Part(_embedding, {"scaled": True}) if _scales_its_rows(module) else None


def _scales_its_rows(module: nn.Embedding) -> bool:
    """As Gemma's does, by its `embed_scale`."""
    if not isinstance(getattr(module, "embed_scale", None), Tensor):
        return False
    with isolated():
        weight, scale, ids = torch.randn(8, 4), torch.tensor(3.0), torch.arange(8).flip(0)[None]
        members = {"weight": weight, "embed_scale": scale, "padding_idx": None}
        try:
            return torch.equal(stand_in(module, members, training=True)(ids), weight[ids] * scale)
        except Exception:  # whatever it is, it isn't this function
            return False


def _embedding(
    module: Any, *args: Any, dtype: torch.dtype | None, scaled: bool, **kwargs: Any
) -> Tensor:
    rows = nn.Embedding.forward(module, *in_order(module, args, kwargs))
    rows = rounded(rows, compute_dtype(rows, dtype))
    return rows * module.embed_scale.to(rows.dtype) if scaled else rows
