"""Carries the boundaries of packed samples from a model's arguments down to its delta-rule layers.

transformers never gives such a layer `position_ids`, and in some versions no keywords at all. So
the model finds the samples, once a call, and each decoder layer hands them on in the place of the
`attention_mask`, which every version passes. Being arguments, they survive checkpointing.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.import_utils import is_tracing

from samebits.core.patching import Site
from samebits.linattn.integrations._packing import Packing, find_packing, sample_of_each_token

# The model's keyword for a `MaskAndPacking`, whose mask is None if transformers passes it on.
KEYWORD = "samebits_packing"


class MaskAndPacking(NamedTuple):
    mask: Tensor | None
    packing: Packing


def parent_sites(root: nn.Module, prefix: str) -> Iterator[Site]:
    """The decoder layer and the model that hold the layer at `prefix`, where they lie in `root`."""
    path = prefix.split(".")[:-1]
    parents = [(path[:at], root.get_submodule(".".join(path[:at]))) for at in range(len(path))]
    if not any(isinstance(module, GradientCheckpointingLayer) for _, module in parents):
        warnings.warn(
            "a delta-rule layer that is patched without its decoder layer can't see position_ids, "
            "and so can't keep packed samples apart: patch the whole model to pack",
            stacklevel=2,
        )
    for kind, forward in _FORWARDS.items():
        for at, module in [each for each in parents if isinstance(each[1], kind)][-1:]:
            names = tuple(inspect.signature(type(module).forward).parameters)[1:]
            if "position_ids" in names or kind is PreTrainedModel:
                name = ".".join([*at, "forward"])
                yield Site(name, module, "forward", forward, {"names": names}, wraps=True)


def _model_forward(model: Any, /, *args: Any, names: tuple[str, ...], **kwargs: Any) -> Any:
    given = dict(zip(names, args, strict=False)) | kwargs
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None or tokens.shape[1] <= 1:
        return _call(model, names, args, kwargs)
    mask, cache = given.get("attention_mask"), _cache(given)
    padding = _padding_mask(mask, tokens.shape[1])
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
    return _call(model, names, args, kwargs, **changes)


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


def _decoder_layer_forward(block: Any, /, *args: Any, names: tuple[str, ...], **kwargs: Any) -> Any:
    lost, packing = kwargs.pop(KEYWORD, (None, None))
    given = dict(zip(names, args, strict=False)) | kwargs
    shape, mask = given["hidden_states"].shape[:2], given.get("attention_mask")
    if packing is None:  # the model itself isn't patched, or this is decode
        if shape[1] <= 1:
            return _call(block, names, args, kwargs)
        if (cache := _cache(given)) is not None and cache.has_previous_state():
            given["position_ids"] = None  # some versions then hide where the padding is
        packing = find_packing(shape, _padding_mask(mask, shape[1]), given)
    both = MaskAndPacking(mask if lost is None else lost, packing)
    return _call(block, names, args, kwargs, attention_mask=both)


def _call(
    module: Any,
    names: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    **changes: Any,
) -> Any:
    """Calls the framework's forward. Positional arguments stay so, which checkpointing needs."""
    changed = [changes.pop(name, value) for name, value in zip(names, args, strict=False)]
    args, kwargs = (*changed, *args[len(changed) :]), kwargs | changes
    if (inner := kwargs.pop("inner", None)) is not None:
        return inner(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def _cache(given: dict[str, Any]) -> Any:
    return given.get("past_key_values") if given.get("cache") is None else given["cache"]


def _padding_mask(mask: Any, length: int) -> Tensor | None:
    if isinstance(mask, dict):  # one for each type of layer
        mask = mask.get("linear_attention")
    return mask[:, -length:] if _is_2d(mask) else None


def _is_2d(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2


def _is_4d(mask: Any) -> bool:
    return hasattr(mask, "shape") and len(mask.shape) == 4  # it may be flex attention's BlockMask


_FORWARDS: dict[type, Callable[..., Any]] = {
    PreTrainedModel: _model_forward,
    GradientCheckpointingLayer: _decoder_layer_forward,
}
