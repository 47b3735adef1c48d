"""The Triton backend. H is a compile-time value, so the padding to a power of two costs nothing."""

from samebits.adaln.plan import unsupported
from samebits.adaln.triton.backward import modulate_backward
from samebits.adaln.triton.forward import modulate

__all__ = ["modulate", "modulate_backward", "unsupported"]
