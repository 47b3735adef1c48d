"""Follows a patched model from call to call, for what `patch` couldn't see when it ran."""

from collections.abc import Callable, Iterable
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from samebits.core.patching import patched_methods
from samebits.models.handle import ModelPatch, OnUncovered, report
from samebits.models.trainers import imported_trainers


class Watch:
    """Calls `patch_again(model)` when a model's modules or the imported trainers have changed."""

    def __init__(
        self,
        model: nn.Module,
        patch_again: Callable[[nn.Module], ModelPatch],
        on_uncovered: OnUncovered,
    ) -> None:
        self.model, self.patch_again, self.on_uncovered = model, patch_again, on_uncovered
        self._begin()
        self.remember()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"on_uncovered": "warn"} | state)  # version 0.1.0 didn't store it
        self._begin()

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("extensions", "handles", "attributes")
        return {name: x for name, x in vars(self).items() if name not in left_out}

    def _begin(self) -> None:
        self.extensions: list[ModelPatch] = []
        self.handles: list[
            tuple[ModelPatch, str]
        ] = []  # with the model's path in what each patched
        self.compute_dtypes: dict[torch.dtype, torch.dtype] = {}  # by the weights' type
        self.attributes: list[dict[str, Any]] | None = None  # each leaf's `vars`
        self.trainers: list[str] = []  # a copy may be in another process, so it looks again

    def remember(self) -> None:
        modules = list(self.model.modules())
        self.leaves = list(filter(_has_watched_forward, modules))
        self.attributes = None
        self.parents = [x for x in modules if isinstance(x._modules, dict) and x._modules]
        self.weighted = _count_weighted(self.model)
        self.state = [dict(x) if isinstance(x, dict) else x for x in self._state()]
        self.trainers = imported_trainers()

    def catch_up(self, stored: torch.dtype, computed: torch.dtype) -> None:
        """Runs before each call, with the weights' type and the one that the call computes in."""
        if torch.compiler.is_compiling():
            if _count_weighted(self.model) != self.weighted:
                self._extend()
            return
        if self._state() != self.state or imported_trainers() != self.trainers:
            self._extend()
        if self.compute_dtypes.setdefault(stored, computed) is not computed:
            self._report_compute_dtypes(self.compute_dtypes[stored], computed)
            self.compute_dtypes[stored] = computed

    def undo(self) -> None:
        while self.extensions:
            self.extensions.pop().undo()

    def _state(self) -> list[Any]:
        """The children and the forwards. Every decode step pays for it, so it has no loop."""
        if self.attributes is None:
            self.attributes = list(map(vars, self.leaves))
        forwards = map(dict.get, self.attributes, repeat("forward"))
        return [*map(attrgetter("_modules"), self.parents), *forwards]

    @torch.compiler.disable(reason="the model has new modules: call samebits.models.patch again")
    def _extend(self) -> None:
        self.extensions.append(self.patch_again(self.model))
        self._tell_handles(self.extensions[-1].uncovered)
        self.remember()

    def _report_compute_dtypes(self, *dtypes: torch.dtype) -> None:
        """As when a trainer samples outside the autocast that it trains under."""
        reason = (
            f"has computed in both {' and '.join(sorted(map(str, dtypes)))}, as autocast changed "
            "between calls. If those are rollout and training, pass patch a dtype"
        )
        uncovered = {type(self.model).__name__: reason}
        self._tell_handles(uncovered)
        if self.on_uncovered != "ignore":  # never an error: it may be an evaluation in float32
            report(uncovered, "warn")

    def _tell_handles(self, uncovered: dict[str, str]) -> None:
        for handle, path in self.handles:
            for name, reason in uncovered.items():
                inside = "" if path and name == type(self.model).__name__ else name
                handle.uncovered.setdefault(".".join(filter(None, (path, inside))), reason)


def start_watching(wrapped: Iterable[tuple[nn.Module, str]], handle: ModelPatch | None) -> None:
    """Takes each wrapped module as it now is. Later findings go to `handle`, under its path."""
    for module, path in wrapped:
        wrapper: Any = patched_methods(module)["forward"].wrapper  # it may be an earlier patch's
        wrapper.watch.remember()
        if handle is not None:
            wrapper.watch.handles.append((handle, path))


def _has_watched_forward(module: nn.Module) -> bool:
    """Whether other code that took its forward's place, as Liger's does, would bring drift."""
    forward = patched_methods(module).get("forward")
    is_replaced = forward is not None and forward.active
    return is_replaced or (bool(module._parameters) and not module._modules)


def _count_weighted(model: nn.Module) -> int:
    """Adapters add to it. Wrappers don't, so they leave a compiled graph whole."""
    return len([x for x in model.modules() if x._parameters])
