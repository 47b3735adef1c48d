"""An attention layer's keys and values, in vLLM's pages."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig

from samebits.vllm.served.engine import Pages
from samebits.vllm.served.ranks import Ranks
from samebits.vllm.served.survey import AttentionShape


class PagedLayer(AttentionLayerBase):
    def __init__(self, shape: AttentionShape, ranks: Ranks) -> None:
        self.shape, self.ranks, self.kv_cache = shape, ranks, torch.empty(0)

    def get_attn_backend(self) -> type[AttentionBackend]:
        return PagedBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=self.ranks.own_count(self.shape.key_heads),
            head_size=self.shape.head_size,
            head_size_v=self.shape.head_size,
            dtype=vllm_config.model_config.dtype,
        )
        if self.shape.window is None:
            return FullAttentionManager.layer_config(spec)
        return SlidingWindowManager.layer_config(spec, sliding_window=self.shape.window)

    def at_step(self, step: CommonAttentionMetadata, token_slots: torch.Tensor) -> Pages:
        # vLLM's view is `[blocks, heads, tokens, key and value]`.
        keys, values = self.kv_cache.transpose(1, 2).chunk(2, -1)
        return Pages(
            keys, values, token_slots, step.block_table_tensor, step.seq_lens, step.query_start_loc
        )


class PagedBuilder(AttentionMetadataBuilder):
    """The kernels read vLLM's own description of a step, which stays in place for a graph."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # the base's is abstract
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> CommonAttentionMetadata:
        return common_attn_metadata


class PagedBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "SAMEBITS_ATTENTION"

    @staticmethod
    def get_builder_cls() -> type[PagedBuilder]:
        return PagedBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]
