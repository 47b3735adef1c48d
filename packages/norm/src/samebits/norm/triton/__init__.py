"""The Triton backend."""

from samebits.norm.limits import why_too_wide as unsupported
from samebits.norm.triton.backward import normalize_backward
from samebits.norm.triton.forward import normalize

__all__ = ["normalize", "normalize_backward", "unsupported"]
