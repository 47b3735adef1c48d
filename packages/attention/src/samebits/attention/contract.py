"""The number of the contract that README.md states, and the limits of a call."""

from samebits.core.dispatch import Operator

ATTENTION = Operator("attention", contract=1)

PAGE_MULTIPLE = 16
MOST_TOKENS = 2**30  # so that kernels can add two positions in 32 bits
