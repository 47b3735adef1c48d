"""The contract in PyTorch, for CPU and GPU tensors."""

from samebits.sigma_h3.reference.schedule import build_schedule
from samebits.sigma_h3.reference.steps import (
    transition,
    transition_backward,
    update,
    update_backward,
)

__all__ = ["build_schedule", "transition", "transition_backward", "update", "update_backward"]
