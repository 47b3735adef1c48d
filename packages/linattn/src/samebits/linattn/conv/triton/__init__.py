"""The Triton backend."""

from samebits.linattn.conv.triton.backward import convolve_backward
from samebits.linattn.conv.triton.forward import convolve

__all__ = ["convolve", "convolve_backward"]
