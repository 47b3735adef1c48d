"""Wraps the forward of a model's stack of layers, which sees the whole batch."""

import inspect
import sys
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from samebits.core.patching import PatchError
from samebits.linattn.integrations.samples import KEYWORD, cache_of, packing_arguments
from samebits.linattn.integrations.transformers import is_patched_layer
from samebits.models.pointwise import PointwiseWrapper
from samebits.models.precision import compute_dtype, computing_in, rounded
from samebits.models.transformers.attention import IMPLEMENTATION, OFFSETS
from samebits.models.transformers.configs import OwnConfigs
from samebits.models.transformers.delta_rule import padding_arguments
from samebits.models.transformers.engine import ENGINE, engine_arguments
from samebits.models.transformers.masks import is_layout, read_layout
from samebits.models.watch import Watch

_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", "inputs_embeds"}


def backbones_of(model: nn.Module) -> list[tuple[str, Any]]:
    """The innermost models that take tokens and their positions, with their names."""
    found = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and set(_argument_names(module)) >= _ARGUMENTS
    ]
    return [
        (name, module)
        for name, module in found
        if not any(other is not module and other in module.modules() for _, other in found)
    ]


def _argument_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


class BackboneWrapper(PointwiseWrapper):
    """Gives the layers one compute type, positions that skip padding, and packed samples' offsets.

    Args:
        root: the model that was patched.
        attends: whether the layers get our attention.
    """

    def __init__(
        self,
        root: nn.Module,
        backbone: Any,
        *,
        dtype: torch.dtype | None,
        attends: bool,
        has_functions: bool,
        watch: Watch | None,
    ) -> None:
        super().__init__(has_functions=has_functions)
        self.root, self.backbone, self.dtype, self.watch = root, backbone, dtype, watch
        self.attends, self.names = attends, _argument_names(backbone)
        self.is_hybrid = any(map(is_patched_layer, backbone.modules()))
        self.their_attention = backbone.config._attn_implementation
        self.configs: OwnConfigs | None = None

    def attach(self) -> None:
        if self.attends:
            self.configs = OwnConfigs(self.root, self.backbone)

    def detach(self) -> None:
        if self.watch is not None:
            self.watch.undo()
        if self.configs is not None:
            self.configs.give_back()

    def __call__(self, run: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.names, args, strict=False)) | kwargs
        embedded = given.get("inputs_embeds")
        inputs = embedded if given.get("input_ids") is None else given["input_ids"]
        if inputs is None:
            return run(*args, **kwargs)  # it raises
        embedding = owner.get_input_embeddings()
        if (like := next(embedding.parameters(), None)) is None:
            like = embedding.weight  # FSDP1 leaves a plain tensor in a parameter's place
        if embedded is not None and embedded.element_size() < like.element_size():
            like = embedded  # FSDP keeps float32 masters, and gathers them in 16 bits
        dtype = compute_dtype(like, self.dtype)
        if self.watch is not None and ENGINE not in kwargs:
            self.watch.catch_up(like.dtype, dtype)
        changes = {} if embedded is None else {"inputs_embeds": rounded(embedded, dtype)}
        if ENGINE in kwargs:
            changes |= engine_arguments(inputs)
        elif self.attends:
            self._check_attention(owner)
            changes |= _describe_samples(owner, given, inputs, is_hybrid=self.is_hybrid)
        args = tuple(changes.pop(name, x) for name, x in zip(self.names, args, strict=False))
        with computing_in(dtype, inputs.device):
            return super().__call__(run, owner, *args, **kwargs | changes)

    def _check_attention(self, owner: Any) -> None:
        if owner.config._attn_implementation != IMPLEMENTATION:
            raise PatchError(
                f"attn_implementation was set to {owner.config._attn_implementation!r} on a "
                "patched model, which would bring the drift back: undo the patch first"
            )
        if not torch.compiler.is_compiling() and _splits_sequences(self.their_attention):
            raise PatchError(
                "sequence parallelism or another library's attention is in force, and a patched "
                "model would bypass it"
            )


def _splits_sequences(implementation: str | None) -> bool:
    """verl, DeepSpeed and PyTorch each exchange tokens inside an attention that ours replaces."""
    ulysses = sys.modules.get("verl.utils.ulysses")
    theirs = ALL_ATTENTION_FUNCTIONS.get(implementation)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return (
        (ulysses is not None and ulysses.get_ulysses_sequence_parallel_world_size() > 1)
        or getattr(theirs, "__module__", "").startswith("deepspeed")
        or (not isinstance(sdpa, BuiltinFunctionType) and "distribute" in repr(sdpa))
    )


def _describe_samples(
    model: Any, given: dict[str, Any], inputs: Tensor, *, is_hybrid: bool
) -> dict[str, Any]:
    mask, length = given.get("attention_mask"), inputs.shape[1]
    needs_positions = given.get("position_ids") is None
    real = earlier = None
    if length > 1 or needs_positions or is_hybrid:
        real, earlier = _read_mask(mask, inputs, cache_of(given), count=needs_positions)
    changes = packing_arguments(model, given if real is None else given | {"attention_mask": real})
    if changes and (offsets := changes[KEYWORD].packing.offsets) is not None:
        return changes | {OFFSETS: offsets}
    if real is not None and earlier is not None:  # as `generate` counts them
        changes["position_ids"] = (earlier + real.cumsum(1) - 1) * real
    return changes | padding_arguments(real) if is_hybrid and real is not None else changes


def _read_mask(
    mask: Any, inputs: Tensor, cache: Any, *, count: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Which of this call's tokens are real, and with `count` how many real ones came before."""
    length = inputs.shape[1]
    # `generate` and a vision-language model may have described the batch already.
    for each in mask.values() if isinstance(mask, dict) else [mask]:
        if is_layout(each):
            layout = read_layout(each, length)
            return layout.real_queries(length), layout.earlier_tokens() if count else None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None, None
    real = mask.to(inputs.device) != 0
    if not getattr(cache, "is_compileable", False):
        if count and cache is not None:  # a decode loop may pass the mask of its final length
            real = real[:, : cache.get_seq_length() + length]
        return real[:, -length:], real[:, :-length].sum(1, keepdim=True) if count else None
    # A static cache's mask may be longer than the tokens so far.
    columns, past = torch.arange(real.shape[1], device=real.device), cache.get_seq_length()
    own = real.index_select(1, (columns[:length] + past).clamp(max=real.shape[1] - 1))
    return own, (real & (columns < past)).sum(1, keepdim=True) if count else None
