"""The Triton backend."""

from samebits.moe.triton.combining import combine, combine_backward
from samebits.moe.triton.dispatching import dispatch
from samebits.moe.triton.routing import route, route_backward

__all__ = ["combine", "combine_backward", "dispatch", "route", "route_backward"]
