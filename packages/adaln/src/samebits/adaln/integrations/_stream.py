"""The residual path of a patched block, on which the norms and gates are fused."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samebits.adaln import gated_residual, gated_residual_modulate, modulate
from samebits.core.patching import call_through, has_user_hooks, unwrapped


class Stream:
    """One kind of token. `index` gives each token's row of the tables.

    With the option `fused=False`, it calls each norm and modulates in plain PyTorch. With
    `round_weights=True`, it rounds a fused norm's weight to the tokens' type.
    """

    def __init__(self, x: Tensor, options: dict[str, Any], index: Tensor | None = None) -> None:
        self.x = x
        self.options: dict[str, Any] = options | {"index": index}
        self.fused = self.options.pop("fused", True)
        self.round_weights = self.options.pop("round_weights", False)

    def read(self, norm: Any, scale: Tensor, shift: Tensor) -> Tensor:
        if not self._fuses(norm):
            return plain_modulate(norm(self.x), scale, shift, self.options["index"])
        return self._run(modulate, norm, scale, shift)

    def add(self, branch: Tensor, gate: Tensor) -> Tensor:
        self.x = gated_residual(self.x, branch, gate, **self.options)
        return self.x

    def add_and_read(
        self, branch: Tensor, gate: Tensor, norm: Any, scale: Tensor, shift: Tensor
    ) -> Tensor:
        if not self._fuses(norm):
            self.add(branch, gate)
            return self.read(norm, scale, shift)
        x, y = self._run(gated_residual_modulate, norm, branch, gate, scale, shift)
        self.x = x.to(self.x.dtype)  # FSDP may have cast the norm's results
        return y

    def _fuses(self, norm: nn.Module) -> bool:
        return self.fused and not has_user_hooks(norm)  # they must see the norm's own result

    def _run(self, operator: Callable[..., Any], norm: Any, *operands: Tensor) -> Any:
        tensors = self.x, *operands
        function = partial(_in_norm, operator, [x.dtype for x in tensors], self.round_weights)
        if norm.weight is None:
            return function(norm, *tensors, **self.options)
        return call_through(norm, function, *tensors, **self.options)


def _in_norm(
    operator: Callable[..., Any],
    dtypes: list[torch.dtype],
    round_weights: bool,
    norm: Any,
    *tensors: Tensor,
    **options: Any,
) -> Any:
    # A norm that FSDP keeps in float32 gets widened inputs, which would be rounded differently.
    restored = [x.to(dtype) for x, dtype in zip(tensors, dtypes, strict=True)]
    weight = norm.weight
    if round_weights and weight is not None:
        weight = weight.to(dtypes[0])
    return operator(*restored, norm=kind_of(norm), weight=weight, eps=norm.eps, **options)


def kind_of(norm: nn.Module) -> str:
    return "layer" if isinstance(unwrapped(norm)[0], nn.LayerNorm) else "rms"


def plain_modulate(x: Tensor, scale: Tensor, shift: Tensor, index: Tensor | None) -> Tensor:
    scale, shift = (per_token(table, index) for table in (scale, shift))
    return (x * (1 + scale) + shift).to(x.dtype)


def per_token(table: Tensor, index: Tensor | None) -> Tensor:
    if index is not None:
        return table[index]
    return table[:, None] if table.ndim == 2 else table
