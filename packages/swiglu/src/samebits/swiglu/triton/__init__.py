"""The Triton backend."""

from samebits.swiglu.triton.kernels import activate, activate_backward

__all__ = ["activate", "activate_backward"]
