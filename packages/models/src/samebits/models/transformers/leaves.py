"""Chooses the replacement of each leaf module."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from samebits.core.patching import (
    Site,
    enclosing_kernel_sites,
    modules_of,
    stand_in_key,
    unwrapped,
)
from samebits.models.leaves import has_foreign_forward, is_quantised
from samebits.models.parts.experts import experts_part, router_part
from samebits.models.parts.linear import embedding_part, linear_part
from samebits.models.parts.norm import norm_part
from samebits.models.parts.part import Part
from samebits.models.parts.rotary import rotary_part
from samebits.models.transformers.rope import rope_part


def leaf_sites(model: nn.Module, dtype: torch.dtype | None) -> list[Site]:
    modules = [(prefix, x) for prefix, x in modules_of(model) if _is_replaceable(x)]
    heads = _heads(model)
    probed: dict[Hashable, Part | None] = {}
    parts: dict[nn.Module, Part | None] = {}
    for _, module in modules:
        part = linear_part(module, is_head=module in heads) or experts_part(module)
        if part is None and not module._modules:
            if (key := stand_in_key(module)) not in probed:
                probed[key] = _probed_part(module)
            part = probed[key]
        parts[module] = part

    tables = [x for part in parts.values() if part for x in part.options.get("tables", {}).values()]
    if len(layouts := {table.layout for table in tables}) == 1:
        (layout,) = layouts
        by_class = {type(module): module for module, part in parts.items() if part is None}
        ropes = {cls: rope_part(module, layout) for cls, module in by_class.items()}
        parts = {module: part or ropes[type(module)] for module, part in parts.items()}

    sites = [
        Site(f"{prefix}forward", module, "forward", part.function, part.options | {"dtype": dtype})
        for prefix, module in modules
        if (part := parts[module]) is not None
    ]
    return sites + enclosing_kernel_sites(model, sites)


def _is_replaceable(module: nn.Module) -> bool:
    return not is_quantised(module) and not has_foreign_forward(module)


def _probed_part(module: nn.Module) -> Part | None:
    return embedding_part(module) or rotary_part(module) or router_part(module) or norm_part(module)


def _heads(model: nn.Module) -> set[nn.Module]:
    models: list[Any] = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    heads = [head for x in models if (head := x.get_output_embeddings()) is not None]
    return {getattr(x, "base_layer", x) for head in heads for x in unwrapped(head)}
