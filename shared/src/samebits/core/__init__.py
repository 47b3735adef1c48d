"""What every samebits operator shares: the choice of backend, its trace and strict mode."""

from samebits.core import testing
from samebits.core.errors import BackendError, FallbackWarning, QualificationError
from samebits.core.settings import TraceRecord, strict, trace, use_backend

__all__ = [
    "BackendError",
    "FallbackWarning",
    "QualificationError",
    "TraceRecord",
    "strict",
    "testing",
    "trace",
    "use_backend",
]
