"""The Triton backend."""

from samebits.norm.plan import why_too_large as unsupported
from samebits.norm.triton.backward import normalize_backward
from samebits.norm.triton.forward import normalize

__all__ = ["normalize", "normalize_backward", "unsupported"]
