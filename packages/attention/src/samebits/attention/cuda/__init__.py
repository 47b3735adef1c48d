"""The CUDA backend, for Hopper: describes each call to the kernels in csrc/."""

from samebits.attention.cuda.forward import attention, unsupported

__all__ = ["attention", "unsupported"]
