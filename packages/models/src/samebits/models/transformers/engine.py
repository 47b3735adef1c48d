"""How a serving engine runs a patched model's layers on its own caches.

The engine passes itself to the stack of layers as the keyword `ENGINE`, with all its sequences'
tokens in one row. Everything but the steps that read earlier tokens runs as it does in training.
"""

from typing import Any, Protocol

from torch import Tensor, nn

from samebits.linattn.integrations.engine import ENGINE, StateKeeper
from samebits.linattn.integrations.samples import KEYWORD, MaskAndPacking, Packing

__all__ = ["ENGINE", "Engine"]


class Engine(StateKeeper, Protocol):
    def attention(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """What `attention(q, k, v, **options)` gives each sequence, after its earlier tokens."""


def engine_arguments(tokens: Tensor) -> dict[str, Any]:
    """Stops every search for where sequences start, which would wait for the GPU."""
    return {
        "attention_mask": tokens.new_empty(1, 1, 1, 0),  # transformers passes a 4-D one on
        "use_cache": False,
        KEYWORD: MaskAndPacking(None, Packing(tokens.shape[1])),
    }
