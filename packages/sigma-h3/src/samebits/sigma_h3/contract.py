"""The constants of the arithmetic contract that README.md states. csrc/ has their CUDA twins."""

import math

from samebits.core.dispatch import Operator

SIGMA_H3 = Operator("sigma-h3", contract=1)

STEP_FORMS = ("blend", "velocity", "stochastic")
FORMS = (*STEP_FORMS, "scale_noise")
KINDS = ("flow_grpo", "dance_grpo", "cps")
DIRECTIONS = ("data", "noise")  # where a velocity points; the backends take the first

MAX_POINTS = 2**24  # float32 holds every index
SCHEDULE_TILE = 4096  # points that are counted together; no bit depends on it

NEARLY_ONE = 1 - 2.0**-16  # a first sigma from here on stands for 1
MIN_TIMESTEP = -(2.0**-8)  # a first sigma can round to just above 1
QUAD = 4  # neighbours, whose squares are added first
TILE = 2048  # values that are summed in float32
LANES = 1024  # running float64 sums over a sample's tiles
HALF_LOG_TWO_PI = 0.9189385332046727
COSINE_TERMS = 12


def noise_parameter(kind: str, noise_level: float) -> float:
    """The one number that a kernel gets: the noise level, or for CPS `1 - cos(level * pi / 2)`.

    That is summed from its series, since `math.cos` differs between platforms.
    """
    if kind != "cps":
        return noise_level
    angle = noise_level * (math.pi / 2)
    total = 0.0
    for n in range(2 * COSINE_TERMS, 0, -2):
        total = angle * angle / (n * (n - 1)) * (1 - total)
    return total
