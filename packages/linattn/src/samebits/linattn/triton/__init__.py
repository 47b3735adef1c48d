"""The Triton backend: the recurrence in chunks of 64 tokens, on tensor cores.

`plan` cuts sequences into chunks, `inputs` applies the fused norm and gates, `prepare` turns each
chunk into matrices that don't depend on the rule, and `scan` carries the state through them.
"""

import torch

from samebits.linattn.calls import Call
from samebits.linattn.triton.backward import attend_backward
from samebits.linattn.triton.forward import append, attend

__all__ = ["append", "attend", "attend_backward", "unsupported"]

WIDEST = 256


def unsupported(call: Call) -> str | None:
    if call.q.dtype not in (torch.bfloat16, torch.float16):
        return f"q must be bfloat16 or float16, got {call.q.dtype}"
    if max(call.k.shape[3], call.v.shape[3]) > WIDEST:
        return f"K and V must be at most {WIDEST}, got {call.k.shape[3]} and {call.v.shape[3]}"
    return None
