"""Chooses the replacement of each leaf module."""

from typing import Any

import torch
from diffusers.models.embeddings import PatchEmbed
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from samebits.core.autocast import autocast_input
from samebits.core.patching import Site, modules_of
from samebits.models.diffusers.attention import attention_part
from samebits.models.diffusers.families import Family, is_kept_in_float32
from samebits.models.leaves import part_sites, recognise
from samebits.models.parts.gated_projection import gated_projection_part
from samebits.models.parts.linear import embedding_part, linear_part
from samebits.models.parts.norm import norm_part
from samebits.models.parts.part import Part, in_order
from samebits.models.parts.patch_embedding import patch_embedding_part


def leaf_sites(transformer: nn.Module, family: Family, dtype: torch.dtype | None) -> list[Site]:
    def at_sight(module: nn.Module) -> Part | None:
        return (
            linear_part(module, is_head=False)
            or patch_embedding_part(module)
            or attention_part(module, family)
            or gated_projection_part(module)
        )

    parts = recognise(transformer, at_sight, lambda x: embedding_part(x) or norm_part(x))
    if (reader := transformer._modules.get(family.reads_prompt or "")) in parts:
        parts[reader] = Part(_on_rounded_prompt, {"part": parts[reader]})
    sites = []
    for prefix, module in modules_of(transformer):
        if (part := parts.get(module)) is not None and is_kept_in_float32(transformer, prefix):
            parts[module] = Part(_in_own_dtype, {"part": part})
        if isinstance(module, PatchEmbed):
            name = "cropped_pos_embed"
            sites.append(Site(prefix + name, module, name, _rounded_positions, {}))
    return sites + part_sites(transformer, parts, dtype)


def _in_own_dtype(
    module: nn.Module, *args: Any, dtype: torch.dtype | None, part: Part, **kwargs: Any
) -> Tensor:
    """A model keeps a few layers in float32 for their precision, which autocast would take away."""
    (x,) = in_order(module, args, kwargs)
    with torch.autocast(x.device.type, enabled=False):
        return part.function(module, x, dtype=None, **part.options)


def _on_rounded_prompt(
    module: nn.Module, *args: Any, dtype: torch.dtype | None, part: Part | None, **kwargs: Any
) -> Any:
    """The transformer's wrapper can't do this, since accelerate's autocast may begin inside it."""

    def rounded(x: Any) -> Any:  # Wan's timesteps come here too, with one dimension
        return autocast_input(x) if isinstance(x, Tensor) and x.ndim == 3 else x

    args, kwargs = tree_map(rounded, (args, kwargs))
    if part is None:
        return type(module).forward(module, *args, **kwargs)
    return part.function(module, *args, **kwargs, dtype=dtype, **part.options)


def _rounded_positions(module: Any, height: int, width: int) -> Tensor:
    """SD3's table is a buffer that is saved and rounded with the weights, so it counts as one."""
    return autocast_input(type(module).cropped_pos_embed(module, height, width))
