"""The contract in PyTorch, for any device."""

from samebits.moe.reference.routing import route, route_backward
from samebits.moe.reference.rows import combine, combine_backward, dispatch

__all__ = ["combine", "combine_backward", "dispatch", "route", "route_backward"]
