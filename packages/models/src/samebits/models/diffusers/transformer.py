"""Wraps a transformer's forward, which sees the whole call."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from samebits.core.patching import PatchError
from samebits.models.diffusers.processors import NOT_RIGHT_PADDED, has_inner_padding
from samebits.models.pointwise import PointwiseWrapper
from samebits.models.precision import compute_dtype, computing_in
from samebits.models.refusal import refuse_if
from samebits.models.watch import Watch

# diffusers' hooks that only move or cast weights. The others cache, skip or shard.
_HARMLESS_HOOKS = (
    "group_offloading",
    "layer_execution_tracker",
    "lazy_prefetch_group_offloading",
    "layerwise_casting",
    "peft_autocast_disable",
)
_SHARED_POSITIONS = (
    "must be the same for every sample, since the model gives the first one's positions to all: "
    "put each shape in a batch of its own"
)


class TransformerWrapper(PointwiseWrapper):
    """Gives the layers one compute type, and refuses what they can't compute exactly."""

    def __init__(
        self,
        transformer: nn.Module,
        *,
        dtype: torch.dtype | None,
        has_functions: bool,
        watch: Watch | None,
    ) -> None:
        super().__init__(has_functions=has_functions)
        self.dtype, self.watch = dtype, watch
        self.names = inspect.getfullargspec(inspect.unwrap(type(transformer).forward)).args[1:]

    def detach(self) -> None:
        if self.watch is not None:
            self.watch.undo()

    def __call__(self, run: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        check_setup(owner)
        given = dict(zip(self.names, args, strict=False)) | kwargs
        if not isinstance(latents := given.get("hidden_states"), Tensor):
            return run(*args, **kwargs)  # it raises
        _check_positions(given)
        like = latents.new_empty(0, dtype=owner.dtype)
        dtype = compute_dtype(like, self.dtype)
        if self.watch is not None:
            self.watch.catch_up(like.dtype, dtype)
        with computing_in(dtype, latents.device):
            return super().__call__(run, owner, *args, **kwargs)


def _check_positions(given: dict[str, Any]) -> None:
    """Raises if a sample's positions would depend on its padding or on its batch."""
    mask, shapes = given.get("encoder_hidden_states_mask"), given.get("img_shapes")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        refuse_if(has_inner_padding(mask), NOT_RIGHT_PADDED)
    if isinstance(shapes, list) and any(x != shapes[0] for x in shapes[1:]):
        raise ValueError(f"img_shapes {_SHARED_POSITIONS}; got {shapes}")
    for name in ("img_ids", "txt_ids"):
        if (ids := given.get(name)) is not None and ids.ndim == 3:
            refuse_if((ids != ids[:1]).any(), f"{name} {_SHARED_POSITIONS}")


def check_setup(transformer: Any) -> None:
    """Raises if a sample's result would depend on other calls or on other ranks."""
    if transformer._parallel_config is not None:
        raise PatchError(
            "context or tensor parallelism is enabled, and a patched model can't compute either"
        )
    for module in transformer.modules():
        registry = module.__dict__.get("_diffusers_hook")
        for name in () if registry is None else registry.hooks:
            if name not in _HARMLESS_HOOKS:
                raise PatchError(
                    f"a {type(module).__name__} has diffusers' hook {name!r}. A patched model "
                    "takes no hook that caches or skips a layer, since training couldn't repeat "
                    "its result: remove it, as `disable_cache()` does a cache"
                )
