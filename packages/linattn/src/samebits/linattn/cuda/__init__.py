"""The CUDA backend, for Hopper: describes each call to the kernels in csrc/."""

from samebits.linattn.cuda.backward import attend_backward
from samebits.linattn.cuda.decode import append
from samebits.linattn.cuda.fields import unsupported
from samebits.linattn.cuda.scans import attend

__all__ = ["append", "attend", "attend_backward", "unsupported"]
