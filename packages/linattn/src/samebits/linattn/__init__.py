"""Delta-rule linear attention whose decode, prefill and training return the same bits."""

from samebits.linattn.cache import StateCache
from samebits.linattn.contract import chunk_size
from samebits.linattn.conv import causal_conv1d
from samebits.linattn.ops import Checkpoints, Result, gdn, gdn2, kda

__all__ = [
    "Checkpoints",
    "Result",
    "StateCache",
    "causal_conv1d",
    "chunk_size",
    "gdn",
    "gdn2",
    "kda",
]
