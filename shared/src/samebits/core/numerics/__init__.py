"""Arithmetic with the same bits in PyTorch (`reference`), Triton (`triton`) and CUDA.

It uses only operations that IEEE 754 rounds correctly. docs/numerics.md states it; the CUDA
version is in samebits/numerics.cuh and samebits/reduce.cuh.
"""

import struct


def f32(value: float) -> float:
    """`value` rounded to float32, as a kernel receives it."""
    return struct.unpack("f", struct.pack("f", value))[0]


LN2 = 0.6931471805599453
LOG2E = 1.4426950408889634

# 2^f = 1 + f (c1 + f (c2 + ...)) on |f| <= 1/2: a minimax fit, relative error 9.4e-8.
EXP2_COEFFICIENTS = tuple(
    map(
        float.fromhex,
        ("0x1.62e42ap-1", "0x1.ebf9c2p-3", "0x1.c6b6dap-5", "0x1.3ce8b6p-7", "0x1.5bd9b8p-10"),
    )
)

# Added to a float32 below 2^22, it leaves the nearest integer in the low bits.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000

SQRT_HALF_BITS = 0x3FE6A09E667F3BCD  # float64
LOG_TERMS = 8

LOWEST_SIGMOID_ARGUMENT = -120.0  # from here down, every result and slope rounds to 0
SIGMOID_SATURATION = 32.0  # from here up, the sigmoid and the slope round to 1

# The sigmoid's numerators carry a factor of 2^64 until the last step, so that none underflows.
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
