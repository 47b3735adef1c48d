"""The constants of the arithmetic contract that README.md states. csrc/ has their CUDA twins."""

from samebits.core.dispatch import Operator

MOE = Operator("moe", contract=1)

MOST_EXPERTS = 1024
MOST_CHOICES = 32  # of a token: a warp has a lane for each
MOST_GROUPS = 32  # likewise
MOST_ROWS = 2**31 - 2**12  # row numbers are int32, with room to round up to whole blocks

SIGMOID_EPSILON = 1e-20  # added to a sum of sigmoid scores, which may be 0
PARTIAL_SUMS = 256  # of a weight's gradient; column c adds to number c % 256

# Experts are compared by rank: an int32 in the order of its float32 key, with NaN on top.
NAN_RANK = 2**31 - 1
OUTSIDE_TOP_GROUPS = 1 - 2**31  # below the rank of -inf
