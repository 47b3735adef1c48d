"""The model classes that vLLM runs."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.utils.torch_utils import set_default_torch_dtype

from samebits.core.patching import patched_methods
from samebits.vllm.config import trainers_config
from samebits.vllm.model_state import ExactHybridModelState, ExactModelState
from samebits.vllm.pages import PagedLayer
from samebits.vllm.served.model import ServedModel
from samebits.vllm.served.ranks import Ranks
from samebits.vllm.states import StateLayer


class ExactModel(nn.Module):
    """A patched transformers model, with its parameters under their usual names."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        options, group = vllm_config.model_config, get_tp_group()
        model_class = getattr(transformers, options.architecture)
        ranks = Ranks(group.rank_in_group, group.world_size, partial(group.all_gather, dim=-1))
        device = torch.empty(0).device  # vLLM builds a model with its device as the default
        with torch.device("cpu"), set_default_torch_dtype(torch.float32):
            self.served = ServedModel(
                model_class,
                trainers_config(model_class, options),
                dtype=options.dtype,
                device=device,
                ranks=ranks,
                max_length=options.max_model_len,
            )
        self.model, self.lm_head = self.served.backbone, self.served.head
        self._parameter_names = dict(self.named_parameters()).keys()
        self._register_caches(vllm_config, device)
        if options.architecture.startswith(("Mistral", "Mixtral")):
            # Their repositories hold each weight again, under other names.
            self.allow_patterns_overrides = ["model*.safetensors", "pytorch_model*.bin"]
        for module in self.modules():
            # A reload would swap the parameters for others, where we write in place.
            vars(module)["_skip_layerwise_reload"] = True
            _keep_dummy_norm_neutral(module)

    def _register_caches(self, config: VllmConfig, device: torch.device) -> None:
        names = {module: name for name, module in self.named_modules()}
        survey, ranks, model = self.served.survey, self.served.ranks, config.model_config

        self._paged = {
            module: (names[module], PagedLayer(shape, ranks))
            for module, shape in survey.attentions.items()
        }
        self._states = {
            module: (names[module], StateLayer(shape, ranks, model.dtype, device))
            for module, shape in survey.states.items()
        }
        layers = config.compilation_config.static_forward_context
        layers.update([*self._paged.values(), *self._states.values()])
        # vLLM sizes a hybrid's pages by these, and has others for latent attention.
        shape, sizes = next(iter(survey.attentions.values())), model.model_arch_config
        sizes.head_size, sizes.total_num_kv_heads = shape.head_size, shape.key_heads

    @staticmethod
    def get_model_state_cls() -> type[ExactModelState]:
        return ExactModelState

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, **_: Any) -> Tensor:
        context = get_forward_context()
        steps = context.attn_metadata or {}  # a run that measures memory leaves layers out
        pages = {
            module: layer.at_step(steps[name], context.slot_mapping[name])
            for module, (name, layer) in self._paged.items()
            if name in steps
        }
        states = {
            module: layer.at_step(steps[name])
            for module, (name, layer) in self._states.items()
            if name in steps
        }
        return self.served.hidden_states(input_ids, positions, pages, states)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Takes any of a checkpoint's or a trainer's tensors, whole, on every rank."""
        backbone = f"{self.served.backbone_name}."
        loaded = {name.replace(backbone, "model.", 1) for name in self.served.loader.load(weights)}
        return loaded & self._parameter_names  # vLLM would ask each update for a buffer too

    def fingerprint(self) -> str:
        """With the weights that it has now, to compare with `samebits.models.fingerprint`."""
        return self.served.fingerprint()


class ExactHybridModel(ExactModel):
    is_hybrid = True

    @staticmethod
    def get_model_state_cls() -> type[ExactModelState]:
        return ExactHybridModelState

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Any:
        return _state_layer(vllm_config).get_state_shape()

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> Any:
        return _state_layer(vllm_config).get_state_dtype()

    def get_mamba_state_copy_funcs(self, kinds: Iterable[Any]) -> dict[Any, tuple[Any, ...]]:
        """Each buffer is copied whole."""
        _, layer = next(iter(self._states.values()))
        return dict.fromkeys(kinds, (get_temporal_copy_spec,) * len(layer.shapes))


def _keep_dummy_norm_neutral(module: Any) -> None:
    """As vLLM's own are under `load_format="dummy"`, since random ones change the routing."""
    options = getattr(patched_methods(module).get("forward"), "options", {})
    if "weight_offset" in options and getattr(module, "weight", None) is not None:
        module.weight.dummy_weight_value = 1 - options["weight_offset"]


def _state_layer(config: VllmConfig) -> StateLayer:
    """vLLM asks once the model is built."""
    layers = config.compilation_config.static_forward_context.values()
    return next(x for x in layers if isinstance(x, StateLayer))
