"""The constants of the arithmetic contract that README.md states. csrc/ has their CUDA twins."""

from samebits.core.dispatch import Operator
from samebits.core.numerics import ROUNDER

SWIGLU = Operator("swiglu", contract=1)

LOWEST_ARGUMENT = -120.0  # of the sigmoid: from here down, every result and slope rounds to 0
SATURATION = 32.0  # from here up, the sigmoid and the slope round to 1
LOWEST_GATE = -2048.0  # times any alpha, it is below LOWEST_ARGUMENT

# Numerators carry a factor of 2^64 until the last step, so that nothing underflows before it.
UNLIFT = 2.0**-64
LIFTED_ROUNDER = ROUNDER + 127 + 64  # leaves the exponent field of 2^(k + 64) in the low bits

LN2_HIGH, LN2_LOW = float.fromhex("0x1.62e43p-1"), float.fromhex("-0x1.05c61p-29")

# e^r = 1 + r (1 + r (c2 + r (c3 + ...))) on |r| <= ln(2) / 2: a minimax fit, relative error 3.2e-9.
EXP_COEFFICIENTS = tuple(
    map(
        float.fromhex,
        ("0x1.fffffcp-2", "0x1.555492p-3", "0x1.5558acp-5", "0x1.123974p-7", "0x1.6a5056p-10"),
    )
)

RECIPROCAL_SEED = 0x7EF311C7  # less a float32's bits, it is the reciprocal's to within 5.1%

MIN_ALPHA, MAX_ALPHA = 1 / 16, 16.0
MAX_OFFSET = 8.0  # added to the largest float16, it still rounds to a finite one
MIN_LIMIT = 1e-3  # a normal number in every dtype
