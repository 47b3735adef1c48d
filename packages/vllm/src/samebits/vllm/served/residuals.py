"""Fuses `norm(residual + block(x))` into `add_rms_norm`, which has the bits of the two steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from samebits.core.patching import patched_methods


class _Fusion:
    """Takes over a norm's forward, and answers for the sum that it has just normalised."""

    def __init__(self, norm: nn.Module) -> None:
        self._forward = norm.forward
        self._ready: tuple[Tensor, Tensor] | None = None
        vars(norm)["forward"] = self._normalise

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        self._ready = _, total = self._forward(x, residual=residual)
        return total

    def _normalise(self, x: Tensor) -> Tensor:
        ready, self._ready = self._ready, None
        return ready[0] if ready is not None and ready[1] is x else self._forward(x)


@dataclass
class _AwaitingResidual:
    """A block's result. Being no tensor, it raises for any use but the addition."""

    x: Tensor
    fusion: _Fusion

    def __radd__(self, residual: Tensor) -> Tensor:
        return self.fusion.add(self.x, residual)


def fuse_residual(block: nn.Module, norm: nn.Module) -> None:
    """Leaves them as they are unless `norm` is an RMSNorm with no bias."""
    options = getattr(patched_methods(norm).get("forward"), "options", {})
    if options.get("kind") == "rms" and not options["has_bias"]:
        vars(block)["forward"] = partial(_deferring, block.forward, _Fusion(norm))


def _deferring(forward: Callable[..., Any], fusion: _Fusion, *args: Any, **kwargs: Any) -> Any:
    result = forward(*args, **kwargs)
    if isinstance(result, Tensor):
        return _AwaitingResidual(result, fusion)
    return _AwaitingResidual(result[0], fusion), *result[1:]
