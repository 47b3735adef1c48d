"""What every samebits operator shares: the choice of backend, its trace and strict mode."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from samebits.core.errors import BackendError, FallbackWarning, QualificationError
from samebits.core.settings import TraceRecord, strict, trace, use_backend

if TYPE_CHECKING:
    from samebits.core import testing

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


def __getattr__(name: str) -> ModuleType:
    """`testing` is imported on first use, so that an operator loads no test code."""
    if name == "testing":
        return importlib.import_module("samebits.core.testing")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
