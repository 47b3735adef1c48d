"""The CUDA backend, for Hopper: describes each call to the kernels in csrc/."""

from samebits.attention.cuda.backward import attention_backward
from samebits.attention.cuda.forward import attention, unsupported

__all__ = ["attention", "attention_backward", "unsupported"]
