"""Chooses the replacement of each leaf module."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from samebits.core.patching import Site, unwrapped
from samebits.models.leaves import part_sites, recognise
from samebits.models.parts.experts import experts_part, router_part
from samebits.models.parts.linear import embedding_part, linear_part
from samebits.models.parts.norm import norm_part
from samebits.models.parts.part import Part
from samebits.models.parts.rotary import rotary_part
from samebits.models.transformers.rope import rope_part


def leaf_sites(model: nn.Module, dtype: torch.dtype | None) -> list[Site]:
    heads = _heads(model)
    parts = recognise(
        model, lambda x: linear_part(x, is_head=x in heads) or experts_part(x), _probed_part
    )
    tables = [x for part in parts.values() if part for x in part.options.get("tables", {}).values()]
    if len(layouts := {table.layout for table in tables}) == 1:
        (layout,) = layouts
        by_class = {type(module): module for module, part in parts.items() if part is None}
        ropes = {cls: rope_part(module, layout) for cls, module in by_class.items()}
        parts = {module: part or ropes[type(module)] for module, part in parts.items()}
    return part_sites(model, parts, dtype)


def _probed_part(module: nn.Module) -> Part | None:
    return embedding_part(module) or rotary_part(module) or router_part(module) or norm_part(module)


def _heads(model: nn.Module) -> set[nn.Module]:
    models: list[Any] = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    heads = [head for x in models if (head := x.get_output_embeddings()) is not None]
    adapted = (x.base_layer for head in heads for x in head.modules() if "base_layer" in x._modules)
    return {*adapted, *(x for head in heads for x in unwrapped(head))}
