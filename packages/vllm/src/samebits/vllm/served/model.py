"""Builds the model that a trainer would, patches it, and gives one rank its part."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samebits.core.patching import patched_methods
from samebits.models import patch
from samebits.models.fingerprints import digest_of_logits, probe_tokens
from samebits.models.transformers.backbone import backbones_of
from samebits.models.transformers.engine import ENGINE
from samebits.vllm.served.engine import Pages, RankEngine, States
from samebits.vllm.served.experts import split_experts
from samebits.vllm.served.loading import Loader
from samebits.vllm.served.projections import split_head, split_projections
from samebits.vllm.served.ranks import Ranks
from samebits.vllm.served.residuals import fuse_residual
from samebits.vllm.served.shards import Shards
from samebits.vllm.served.survey import Survey


class ServedModel:
    """Its weights are zeros until they are loaded.

    Args:
        model_class, config: transformers'. Of a vision-language model only the text is served.
        max_length: the most tokens that a sequence will have.
    """

    def __init__(
        self,
        model_class: Any,
        config: Any,
        *,
        dtype: torch.dtype,
        device: torch.device,
        ranks: Ranks,
        max_length: int,
    ) -> None:
        with torch.device("meta"):
            model = model_class._from_config(config, dtype=dtype).eval()
        ((self.backbone_name, self.backbone),) = backbones_of(model)
        self.head = model.get_output_embeddings()
        _check_coverage(model, self.backbone_name)
        _check_length(self.backbone, max_length)
        self.ranks, self.device, self.survey = ranks, device, Survey(self.backbone)
        for attention in self.survey.attentions.values():
            ranks.check_heads(attention.heads, attention.key_heads)
        for state in self.survey.states.values():
            ranks.check_heads(state.value_heads, state.key_heads)
        self.loader = Loader(model, self.backbone_name, self._allocate())
        for block, norm in self.survey.residuals:
            fuse_residual(block, norm)

    def _allocate(self) -> Shards:
        shards, embedding = Shards(self.device), self.backbone.get_input_embeddings()
        is_tied = self.head.weight is embedding.weight
        self.local = split_projections(self.backbone, self.survey, self.ranks, shards)
        for module in self.backbone.modules():
            if hasattr(module, "is_transposed"):
                split_experts(module, self.ranks, shards)
            if module._non_persistent_buffers_set:
                self._compute_buffers(module)
            for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
                if tensor is not None and tensor.is_meta:
                    shards.allocate_whole(module, name)
        split_head(self.head, embedding if is_tied else None, self.ranks, shards)
        return shards

    def _compute_buffers(self, module: nn.Module) -> None:
        """Those that follow from the config, as `from_pretrained` does."""
        for name in module._non_persistent_buffers_set.copy():
            setattr(module, name, torch.empty_like(getattr(module, name), device=self.device))
        self.backbone._init_weights(module)

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor,
        pages: Mapping[nn.Module, Pages],
        states: Mapping[nn.Module, States],
    ) -> Tensor:
        """`[T, hidden]` for a step's `[T]` tokens. The caches are by the survey's modules."""
        engine = {ENGINE: RankEngine(self.ranks, self.local, pages, states)}
        outputs = self.backbone(input_ids=tokens[None], position_ids=positions[None], **engine)
        return outputs.last_hidden_state[0]

    @torch.no_grad()
    def fingerprint(self) -> str:
        """`samebits.models.fingerprint`'s. All the ranks must call it together."""
        tokens = probe_tokens(self.backbone).to(self.device)
        positions = torch.arange(len(tokens), device=self.device)
        return digest_of_logits(self.head(self.hidden_states(tokens, positions, {}, {})))


def _check_coverage(model: Any, backbone: str) -> None:
    """Patches the model. What it leaves in a vision tower doesn't matter here."""
    others = tuple(
        name
        for name, _ in model.named_modules()
        if name and not (f"{name}.".startswith(f"{backbone}.") or backbone.startswith(f"{name}."))
    )
    uncovered = patch(model, on_uncovered="ignore").uncovered
    reasons = [f"{name} {why}" for name, why in uncovered.items() if name not in others]
    if getattr(model.config.get_text_config(), "final_logit_softcapping", None):
        reasons.append("final_logit_softcapping changes the logits after the head")
    if reasons:
        raise ValueError(f"model has parts that may drift: {'; '.join(reasons[:3])}")


def _check_length(backbone: nn.Module, max_length: int) -> None:
    forwards = [patched_methods(x).get("forward") for x in backbone.modules()]
    tables = [table for x in forwards if x for table in x.options.get("tables", {}).values()]
    for limit in (table.limit for table in tables if table.limit is not None):
        if max_length > limit:
            raise ValueError(
                f"max_model_len must be at most {limit}, where this model's RoPE scaling changes "
                f"the frequencies of earlier tokens too, got {max_length}"
            )
