"""The constants of the arithmetic contract that README.md states."""

from samebits.core.arguments import check_choice
from samebits.core.dispatch import Operator

LINATTN = Operator("linattn", contract=2)

RULES = ("gdn", "kda", "gdn2")
CHUNK = 64
NORM_EPSILON = 1e-6
GATE_FLOOR = -128.0  # its exponential is 0 in float32, so any lower gate means the same
PADDING_SLOT = -1


def chunk_size(rule: str) -> int:
    """The tokens between the boundaries at which a plain state continues a sequence exactly."""
    check_choice("rule", rule, RULES)
    return CHUNK
