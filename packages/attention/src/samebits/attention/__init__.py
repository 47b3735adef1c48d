"""Softmax attention whose decode has the bits of training."""

from samebits.attention.ops import attention, paged_attention
from samebits.attention.rotary.ops import rope, write_kv

__all__ = ["attention", "paged_attention", "rope", "write_kv"]
