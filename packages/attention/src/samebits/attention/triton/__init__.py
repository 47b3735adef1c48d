"""The Triton backend. Prefill and decode share `softmax.py`, which fixes every bit of a result."""

from samebits.attention.triton.launch import attention, attention_backward, unsupported

__all__ = ["attention", "attention_backward", "unsupported"]
