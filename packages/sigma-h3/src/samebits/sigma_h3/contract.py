"""The constants of the arithmetic contract that README.md states. csrc/ has their CUDA twins."""

from samebits.core.dispatch import Operator

SIGMA_H3 = Operator("sigma-h3", contract=1)

STEP_FORMS = ("blend", "velocity", "stochastic")
FORMS = (*STEP_FORMS, "scale_noise")
KINDS = ("flow_grpo", "dance_grpo")

MAX_POINTS = 2**24  # float32 holds every index
SCHEDULE_TILE = 4096  # points that are counted together; no bit depends on it

NEARLY_ONE = 1 - 2.0**-16  # a first sigma from here on stands for 1
MIN_TIMESTEP = -(2.0**-8)  # a first sigma can round to just above 1
QUAD = 4  # neighbours, whose squares are added first
TILE = 2048  # values that are summed in float32
LANES = 1024  # running float64 sums over a sample's tiles
HALF_LOG_TWO_PI = 0.9189385332046727
