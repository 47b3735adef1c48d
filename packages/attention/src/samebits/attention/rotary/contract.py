"""The number of the contract that README.md states for `rope` and `write_kv`."""

from samebits.core.dispatch import Operator

ROPE = Operator("rope", contract=1, subpackage="attention.rotary")
