"""Softmax attention whose decode has the bits of training."""

from samebits.attention.ops import attention, paged_attention

__all__ = ["attention", "paged_attention"]
