"""A delta-rule layer's `StateCache` and convolution inputs, in vLLM's pages.

A sequence has one page, which vLLM copies to share a prefix.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from samebits.linattn import StateCache
from samebits.vllm.served.engine import States
from samebits.vllm.served.ranks import Ranks
from samebits.vllm.served.survey import StateShape

_NULL_BLOCK = 0  # what vLLM gives the rows that pad a step


class StateStep(NamedTuple):
    slots: Tensor
    offsets: Tensor | None


class _Views(tuple[Tensor, ...]):
    """A view for each buffer. It holds the others too, since vLLM frees a cache by dropping it."""

    pages: Tensor
    cache: StateCache


class StateLayer(MambaBase):
    kv_cache: _Views
    mamba_type = MambaAttentionBackendEnum.LINEAR

    def __init__(
        self, shape: StateShape, ranks: Ranks, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.rule = shape.rule
        self.form: dict[str, Any] = {
            "key_heads": ranks.own_count(shape.key_heads),
            "key_dim": shape.key_dim,
            "value_heads": ranks.own_count(shape.value_heads),
            "value_dim": shape.value_dim,
            "dtype": dtype,
            "device": device,
        }
        self.rule_layout = StateCache.slot_layout(self.rule, **self.form)
        convolution = (shape.conv_width - 1, shape.conv_channels), dtype
        self.shapes, self.dtypes = zip(*self.rule_layout.values(), convolution, strict=True)

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return self.shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self.dtypes

    def get_attn_backend(self) -> type[AttentionBackend]:
        return StateBackend

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        self.kv_cache = views = _Views(self.kv_cache)
        buffers = dict(zip(self.rule_layout, views[:-1], strict=True))
        views.pages = kv_cache
        views.cache = StateCache(self.rule, len(kv_cache), **self.form, buffers=buffers)

    def at_step(self, step: StateStep) -> States:
        return States(self.kv_cache.cache, self.kv_cache[-1].mT, *step)


class StateBuilder(AttentionMetadataBuilder):
    """Runs before each step, outside its graph."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        most = self.vllm_config.scheduler_config.max_num_seqs
        self.slots = torch.empty(most, dtype=torch.int32, device=self.device)  # a graph reads it

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> StateStep:
        step, count = common_attn_metadata, common_attn_metadata.num_reqs
        caches_prefixes = self.vllm_config.cache_config.enable_prefix_caching
        blocks = mamba_get_block_table_tensor(
            step.block_table_tensor[:count], step.seq_lens, self.kv_cache_spec, caches_prefixes, 0
        )[:, 0]
        self._empty_new_sequences(step, blocks)
        is_padding = (blocks == _NULL_BLOCK) | (step.seq_lens == 0)
        slots = self.slots[:count].copy_(blocks).masked_fill_(is_padding, -1)
        # Under FULL, a graph that was captured on single tokens may replay a prefill.
        graphs_prefill = self.vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL
        is_decode = (
            step.max_query_len == 1 and step.num_actual_tokens == count and not graphs_prefill
        )
        return StateStep(slots, None if is_decode else step.query_start_loc[: count + 1])

    def _empty_new_sequences(self, step: CommonAttentionMetadata, blocks: Tensor) -> None:
        """A new sequence's page holds what its last user left."""
        count = step.num_reqs
        new_tokens = step.query_start_loc_cpu[: count + 1].diff()
        is_new = (step.seq_lens_cpu_upper_bound[:count] == new_tokens) & (new_tokens > 0)
        if is_new.any():
            pages = blocks[async_tensor_h2d(is_new.nonzero()[:, 0], self.device)].long()
            layers = self.vllm_config.compilation_config.static_forward_context
            for name in self.layer_names:
                layers[name].kv_cache.pages.index_fill_(0, pages, 0)


class StateBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "SAMEBITS_DELTA_RULE"

    @staticmethod
    def get_builder_cls() -> type[StateBuilder]:
        return StateBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True
