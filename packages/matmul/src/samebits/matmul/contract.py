"""The number of the contract that README.md states."""

from samebits.core.dispatch import Operator

MATMUL = Operator("matmul", contract=1)
