"""MiniMax-H3's schedule, and RL steps for flow models, with the same bits on every machine."""

from samebits.sigma_h3.ops import SdeStep, scale_noise, sde_step, step
from samebits.sigma_h3.schedules import (
    SigmaSchedule,
    schedule_from_sigmas,
    sigma_schedule,
    sigma_schedules,
)
from samebits.sigma_h3.trajectory import Trajectory, Transitions

__all__ = [
    "SdeStep",
    "SigmaSchedule",
    "Trajectory",
    "Transitions",
    "scale_noise",
    "schedule_from_sigmas",
    "sde_step",
    "sigma_schedule",
    "sigma_schedules",
    "step",
]
