"""The short causal convolution before a delta rule, with the same bits on every backend."""

from samebits.linattn.conv.ops import causal_conv1d

__all__ = ["causal_conv1d"]
