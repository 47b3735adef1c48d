"""The reference backend: the recurrence itself, a token at a time, in float32 or float64.

It uses only elementwise operations and fixed trees of sums, so no batch or cut changes a bit.
"""

from samebits.linattn.reference.backward import attend_backward
from samebits.linattn.reference.forward import append, attend

__all__ = ["append", "attend", "attend_backward"]
