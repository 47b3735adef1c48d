"""How a serving engine keeps a patched layer's states in its own memory."""

from typing import Any, Protocol

from torch import Tensor, nn

__all__ = ["ENGINE", "StateKeeper"]

ENGINE = "samebits_engine"  # the keyword of a model's forward that brings one


class StateKeeper(Protocol):
    """Runs the two steps that read earlier tokens. Tensors are `[1, T, ...]`, packed."""

    def convolution(self, layer: nn.Module, tokens: Tensor, weight: Tensor) -> Tensor:
        """`causal_conv1d`, with SiLU."""

    def delta_rule(
        self, layer: nn.Module, rule: str, inputs: tuple[Tensor, ...], options: dict[str, Any]
    ) -> Tensor:
        """The output of the function named `rule`."""
