"""Carries the boundaries of packed samples from a model's arguments down to its delta-rule layers.

transformers never gives such a layer `position_ids`, and in some versions no keywords at all. So
the model finds the samples, once a call, and each decoder layer hands them on in the place of the
`attention_mask`, which every version passes. Being arguments, they survive checkpointing.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from samebits.core.patching import Site
from samebits.linattn.integrations._packing import find_packing
from samebits.linattn.integrations.samples import (
    KEYWORD,
    MaskAndPacking,
    cache_of,
    packing_arguments,
    padding_mask,
)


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
    changes = {} if KEYWORD in kwargs else packing_arguments(model, given)
    return _call(model, names, args, kwargs, **changes)


def _decoder_layer_forward(block: Any, /, *args: Any, names: tuple[str, ...], **kwargs: Any) -> Any:
    lost, packing = kwargs.pop(KEYWORD, (None, None))
    given = dict(zip(names, args, strict=False)) | kwargs
    shape, mask = given["hidden_states"].shape[:2], given.get("attention_mask")
    if packing is None:  # the model itself isn't patched, or this is decode
        if shape[1] <= 1:
            return _call(block, names, args, kwargs)
        if (cache := cache_of(given)) is not None and cache.has_previous_state():
            given["position_ids"] = None  # some versions then hide where the padding is
        packing = find_packing(shape, padding_mask(mask, shape[1]), given)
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


_FORWARDS: dict[type, Callable[..., Any]] = {
    PreTrainedModel: _model_forward,
    GradientCheckpointingLayer: _decoder_layer_forward,
}
