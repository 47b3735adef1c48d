"""The number of the contract that docs/linear-logprob.md states."""

from samebits.core.dispatch import Operator

LINEAR = Operator("linear-logprob", contract=1, subpackage="logprob.linear")
