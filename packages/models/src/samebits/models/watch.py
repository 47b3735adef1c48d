"""Extends a patch to what comes after it, such as adapters and a trainer's head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from samebits.core.patching import Patch
from samebits.models.trainers import imported_trainers


class Watch:
    """Calls `patch_again(model)` when a model's modules or the imported trainers have changed."""

    def __init__(self, model: nn.Module, patch_again: Callable[[nn.Module], Patch]) -> None:
        self.model, self.patch_again = model, patch_again
        self.extensions: list[Patch] = []
        self.remember()

    def __getstate__(self) -> dict[str, Any]:
        """A copy may be in another process, so it looks at the trainers again."""
        return vars(self) | {"extensions": [], "trainers": []}

    def remember(self) -> None:
        self.leaves = [x for x in self.model.modules() if x._parameters and not x._modules]
        self.parents = [x for x in self.model.modules() if x._modules]
        self.weighted = _count_weighted(self.model)
        self.state, self.trainers = self._state(), imported_trainers()

    def catch_up(self) -> None:
        if torch.compiler.is_compiling():
            if _count_weighted(self.model) != self.weighted:
                self._extend()
        elif self._state() != self.state or imported_trainers() != self.trainers:
            self._extend()

    def undo(self) -> None:
        while self.extensions:
            self.extensions.pop().undo()

    def _state(self) -> list[Any]:
        children = [child for parent in self.parents for child in parent._modules.values()]
        return children + [leaf.__dict__.get("forward") for leaf in self.leaves]

    @torch.compiler.disable(reason="the model has new modules: call samebits.models.patch again")
    def _extend(self) -> None:
        self.extensions.append(self.patch_again(self.model))
        self.remember()


def _count_weighted(model: nn.Module) -> int:
    """Adapters add to it. Wrappers don't, so they leave a compiled graph whole."""
    return len([x for x in model.modules() if x._parameters])
