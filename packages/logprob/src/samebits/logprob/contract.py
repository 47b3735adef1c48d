"""The constants of the arithmetic contract that README.md states. csrc/ repeats them for CUDA."""

from samebits.core.dispatch import Operator

LOGPROB = Operator("logprob", contract=1)

GROUP = 32  # logits that share one exponent
LANES = 8  # interleaved float32 sums in a group
FIXED_POINT = 2.0**24  # a group's sum is at least 1/2, so this loses none of its bits
BINS = 4  # of 16 exponents each
NEAR = 2**22  # exponents below this come out of one float32 FMA
HUGE = 2**32  # from here on, distinct float32 logits are too far apart to share the bins
UNDERFLOW = -127.0  # the base-2 exponent of a term that is exactly 0
MAX_VOCABULARY = 2**23  # so that an int64 bin can't overflow
GRADIENT_LANES = 1024  # interleaved sums over a row of log_softmax's upstream gradient

# Within these bounds, a temperature or cap and its reciprocal are normal float32 numbers.
MIN_SCALE, MAX_SCALE = 1e-30, 1e30

# tanh(a) = a (1 + a^2 (c0 + a^2 (c1 + ...))) on |a| <= 1: a minimax fit, relative error 4.7e-9.
TANH_COEFFICIENTS = tuple(
    float.fromhex(coefficient)
    for coefficient in (
        "-0x1.55553cp-2",
        "0x1.110be4p-3",
        "-0x1.b9623ap-5",
        "0x1.6009a2p-6",
        "-0x1.045fdp-7",
        "0x1.2d9f4ep-9",
        "-0x1.77ca4cp-12",
    )
)
