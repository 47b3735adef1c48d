"""The constants of the contract that docs/sample.md states. csrc/sampling repeats them for CUDA."""

from samebits.core.dispatch import Operator

SAMPLE = Operator("sample", contract=1, subpackage="logprob.sampling")

# A weight is a probability as an integer, with the largest near 2^39. So 2^23 of them fit an int64.
WEIGHT_BITS = 39
SUM_BITS = 24  # of a group's fixed-point sum
NO_TOKEN = -1  # for a row that has no distribution

# Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
