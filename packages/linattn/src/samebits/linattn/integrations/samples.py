"""The arguments with which a transformers model keeps packed samples apart.

samebits-models uses them too, for models that have no delta rule.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from samebits.linattn.integrations._packing import Packing, find_packing, sample_of_each_token

__all__ = ["KEYWORD", "MaskAndPacking", "Packing", "cache_of", "packing_arguments", "padding_mask"]

# The model's keyword for a `MaskAndPacking`, whose mask is None if transformers passes it on.
KEYWORD = "samebits_packing"


class MaskAndPacking(NamedTuple):
    mask: Tensor | None
    packing: Packing


def packing_arguments(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """What to change in the arguments of a model's forward. Decode needs no change."""
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None or tokens.shape[1] <= 1:
        return {}
    mask, cache = given.get("attention_mask"), cache_of(given)
    padding = padding_mask(mask, tokens.shape[1])
    marks = given
    if cache is not None and (is_tracing() or _is_4d(mask)):
        # This is generation, which either can't wait or has hidden where its padding is.
        marks = given | {"position_ids": None}
    packing = find_packing(tokens.shape[:2], padding, marks)
    # A transformers with this method drops the mask after a prefill's first chunk.
    drops_mask = hasattr(model, "_update_linear_attn_mask")
    lost = padding if drops_mask and cache is not None and cache.has_previous_state() else None
    changes: dict[str, Any] = {KEYWORD: MaskAndPacking(lost, packing)}
    if packing.offsets is not None:
        if cache is not None:
            raise ValueError(
                "past_key_values holds one sequence a row, so it can't take packed samples"
            )
        changes |= _packed_attention(given, packing.offsets.to(tokens.device), tokens.shape[:2])
    return changes


def _packed_attention(
    given: dict[str, Any], offsets: Tensor, shape: tuple[int, int]
) -> dict[str, Any]:
    """The arguments with which the softmax layers keep the samples apart too.

    FlashAttention reads the offsets. The other kinds read `position_ids`, and only where there is
    neither a cache nor a padding mask.
    """
    samples = sample_of_each_token(offsets, shape[0] * shape[1])
    counted = (torch.arange(len(samples), device=offsets.device) - offsets[samples]).view(shape)
    changes = {"use_cache": False, "position_ids": _restarting(given.get("position_ids"), counted)}
    if given.get("seq_idx") is None:
        changes["seq_idx"] = samples.view(shape).int()
    has_padding = _is_2d(given.get("attention_mask"))
    if has_padding:
        changes["attention_mask"] = None
    if has_padding or given.get("cu_seq_lens_q") is None:
        longest = shape[1] if torch.compiler.is_compiling() else int(offsets.diff().max())
        changes |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], offsets.int())
        changes |= dict.fromkeys(["max_length_q", "max_length_k"], longest)
    return changes


def _restarting(positions: Tensor | None, counted: Tensor) -> Tensor:
    """The caller's positions, unless they run on across a sample's start."""
    if positions is None:
        return counted
    positions = positions.to(counted.device)
    if positions.ndim == 3:  # only the first of four rows marks samples
        return torch.cat([counted[None], positions[-3:].expand(3, *counted.shape)])
    runs_on = (positions.diff() == 1) & (counted[:, 1:] == 0)
    return counted.where(runs_on.any(), positions)


def cache_of(given: dict[str, Any]) -> Any:
    return given.get("past_key_values") if given.get("cache") is None else given["cache"]


def padding_mask(mask: Any, length: int) -> Tensor | None:
    if isinstance(mask, dict):  # one for each type of layer
        mask = mask.get("linear_attention")
    return mask[:, -length:] if _is_2d(mask) else None


def _is_2d(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2


def _is_4d(mask: Any) -> bool:
    return hasattr(mask, "shape") and len(mask.shape) == 4  # it may be flex attention's BlockMask
