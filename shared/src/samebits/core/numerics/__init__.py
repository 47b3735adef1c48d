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
