"""The Triton backend."""

from samebits.sigma_h3.triton.schedule import build_schedule
from samebits.sigma_h3.triton.transitions import transition, transition_backward
from samebits.sigma_h3.triton.updates import update, update_backward

__all__ = ["build_schedule", "transition", "transition_backward", "update", "update_backward"]
