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
    """The number of tokens that a rule processes together, which is 64.

    A `final_state` passed on as an `initial_state` continues a sequence with the bits of one call
    only after a multiple of this many tokens. A `StateCache` does so from any token.

    Args:
        rule: "gdn", "kda" or "gdn2".
    """
    check_choice("rule", rule, RULES)
    return CHUNK
