"""Helpers for testing that a model or function returns the same bits. They need no pytest."""

from samebits.core.testing.bits import assert_same_bits, fingerprint
from samebits.core.testing.inputs import integers, normal
from samebits.core.testing.invariance import assert_batch_invariant

__all__ = ["assert_batch_invariant", "assert_same_bits", "fingerprint", "integers", "normal"]
