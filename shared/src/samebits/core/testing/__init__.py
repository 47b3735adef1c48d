"""Helpers for testing that a model or function returns the same bits. They need no pytest."""

from samebits.core.testing.bits import assert_same_bits, fingerprint
from samebits.core.testing.drift import Drift, drift_report
from samebits.core.testing.float64 import in_float64
from samebits.core.testing.inputs import integers, normal
from samebits.core.testing.invariance import assert_batch_invariant

__all__ = [
    "Drift",
    "assert_batch_invariant",
    "assert_same_bits",
    "drift_report",
    "fingerprint",
    "in_float64",
    "integers",
    "normal",
]
