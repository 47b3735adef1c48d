"""The constants of the contract in docs/causal-conv1d.md. csrc/conv/ has their CUDA twins."""

from samebits.core.dispatch import Operator

CONV = Operator("causal-conv1d", contract=1, subpackage="linattn.conv")

MOST_TAPS = 4
HISTORY = MOST_TAPS - 1
MOST_TOKENS = 2**30  # in a row

# The gradients of the weight and bias: a sum for each tile of a row's tokens, and then tile i
# adds to partial sum i % FOLD_LANES.
GRADIENT_TILE = 128
FOLD_LANES = 16

# A token's reach is the number of earlier tokens of its sequence, up to HISTORY, or one of these.
PADDING = -1  # gives zeros
BROKEN = -2  # by a bad slot or malformed offsets; gives NaN
