"""The constants of the arithmetic contract that README.md states. csrc/ has their CUDA twins."""

from samebits.core.dispatch import Operator

SWIGLU = Operator("swiglu", contract=1)

LOWEST_GATE = -2048.0  # times any alpha, it is below the sigmoid's lowest argument

MIN_ALPHA, MAX_ALPHA = 1 / 16, 16.0
MAX_OFFSET = 8.0  # added to the largest float16, it still rounds to a finite one
MIN_LIMIT = 1e-3  # a normal number in every dtype
