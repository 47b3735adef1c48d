"""Expert routing, dispatch and combine with the same bits on every backend and in every batch."""

from samebits.moe.calls import Dispatched, Routing
from samebits.moe.ops import combine, dispatch, route

__all__ = ["Dispatched", "Routing", "combine", "dispatch", "route"]
