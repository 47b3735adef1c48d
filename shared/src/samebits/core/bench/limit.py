"""The memory limit of a piece of work: bare reads and copies that move as many bytes."""

import importlib.util
from collections.abc import Callable

import torch

from samebits.core.suite import Traffic

_VECTOR = 4096  # bytes; sizes are rounded down to this


def bare_traffic(passes: list[Traffic], device: torch.device) -> Callable[[], None]:
    """A pass that mostly reads becomes one bare read; any other, one copy of the same total."""
    buffer = torch.randn(max(map(sum, passes)) // 4 + _VECTOR, device=device)
    steps = [_bare_pass(traffic, buffer) for traffic in passes]

    def run() -> None:
        for step in steps:
            step()

    return run


def _bare_pass(traffic: Traffic, buffer: torch.Tensor) -> Callable[[], object]:
    values = max(sum(traffic) // _VECTOR, 1) * _VECTOR // 4
    if traffic.written * 100 >= traffic.read:
        source, target = buffer[:values].chunk(2)
        return lambda: target.copy_(source)
    if buffer.is_cuda and importlib.util.find_spec("triton"):
        from samebits.core.bench.read import bare_read

        return lambda: bare_read(buffer[:values])
    return buffer[:values].sum
