"""Writes weights in place, a tensor at a time, under a checkpoint's names or a trainer's."""

import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    get_model_conversion_mapping,
)
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from samebits.vllm.served.shards import Shard, Shards

_WEIGHT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DERIVED = r"rotary_emb\.inv_freq$"  # old checkpoints hold RoPE's frequencies


class Loader:
    """Finds a tensor's place with the renamings that `from_pretrained` uses.

    Args:
        backbone: the name of the stack of layers in `model`.
    """

    def __init__(self, model: Any, backbone: str, shards: Shards) -> None:
        prefixes = {module: name for name, module in model.named_modules()}
        self.shards = {f"{prefixes[owner]}.{name}": x for (owner, name), x in shards.items()}
        self.backbone, self.known = backbone, model.state_dict().keys()
        transforms = get_model_conversion_mapping(model)
        if any(getattr(x, "is_concatenated", False) for x in prefixes):
            # verl sends every family's experts one by one, under Qwen's names.
            transforms = [*transforms, *get_checkpoint_conversion_mapping("qwen2_moe")]
        self.renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
        self.converters = [x for x in transforms if isinstance(x, WeightConverter)]
        ignored = [_DERIVED, *(model._keys_to_ignore_on_load_unexpected or ())]
        self.ignored = re.compile("|".join(ignored))
        # The sizes of the pieces that have come, by a shard's id, since tied weights share one.
        self._pieces: dict[int, dict[str, int]] = {}

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Returns the names of the weights whose last piece was among these."""
        complete: set[int] = set()
        for given, tensor in weights:
            name, source = self._rename(given)
            if name not in self.shards:
                if name in self.known or self.ignored.search(given):
                    continue  # of a part that isn't served, such as a vision tower
                raise ValueError(f"weights has {given}, which this model doesn't")
            if tensor.dtype not in _WEIGHT_DTYPES:
                raise TypeError(f"weights has {given} in {tensor.dtype}: it can't be quantised")
            shard = self.shards[name]
            if id(shard) in complete and sum(x is shard for x in self.shards.values()) > 1:
                _check_tie(given, shard, tensor)
                continue
            self._write(given, shard, tensor, source)
            pieces = self._pieces.setdefault(id(shard), {})
            pieces[given] = tensor.numel()
            if sum(pieces.values()) >= math.prod(shard.whole_shape):
                complete.add(id(shard))
                pieces.clear()
        return {name for name, shard in self.shards.items() if id(shard) in complete}

    def _rename(self, name: str) -> tuple[str, str | None]:
        """The weight's name here, and the converter's pattern if the tensor is a piece of it."""
        if name in self.known:
            return name, None
        renamed, source = rename_source_key(name, self.renamings, self.converters)
        # A trainer may hold a vision-language checkpoint's text model alone.
        in_backbone = re.sub(r"^model\.", f"{self.backbone}.", renamed)
        return in_backbone if in_backbone in self.known else renamed, source

    def _write(self, given: str, shard: Shard, tensor: Tensor, source: str | None) -> None:
        place, places = 0, 1
        if source is not None:
            converter = next(x for x in self.converters if source in x.source_patterns)
            for operation in converter.operations:
                if isinstance(operation, MergeModulelist):
                    expert, experts = int(re.findall(r"\.(\d+)\.", given)[-1]), len(shard.tensor)
                    if expert >= experts:
                        raise ValueError(f"weights has {given}, but there are {experts} experts")
                    shard = shard.expert(expert)
                elif isinstance(operation, Concatenate):
                    patterns = converter.source_patterns
                    place, places = patterns.index(source), len(patterns)
                else:
                    raise ValueError(f"weights has {given}, which needs {operation} to load")
        expected = list(shard.whole_shape)
        expected[shard.dim] //= places
        if list(tensor.shape) != expected:
            raise ValueError(f"weights has {given} as {list(tensor.shape)}, expected {expected}")
        shard.write(tensor, place * expected[shard.dim])


def _check_tie(given: str, shard: Shard, tensor: Tensor) -> None:
    tensor = tensor.to(shard.tensor)
    if ((tensor != shard.tensor) & ~tensor.isnan()).any():  # in a sparse update, NaN is no change
        raise ValueError(
            f"weights has {given}, which differs from the weight that the config ties it to: set "
            "tie_word_embeddings to false"
        )
