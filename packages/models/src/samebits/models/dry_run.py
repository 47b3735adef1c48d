"""Runs a weightless twin of a model whose leaves are already replaced, to see what is left."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samebits.core.patching import Site, isolated, modules_of, patched_methods
from samebits.models.inspection import Inspection
from samebits.models.leaves import is_quantised
from samebits.models.pointwise import ARITHMETIC, PointwiseWrapper
from samebits.models.twin import weightless_twin


class DryRunBase(ABC):
    """What a model's modules do outside our operators, in training and in evaluation.

    Attributes:
        is_complete: whether the twin ran to its end.
        reasons: why each module may still drift.
        pointwise: the modules with pointwise code, and whether that has more than arithmetic.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        self.model, self.dtype = model, dtype
        self.reasons: dict[nn.Module, str] = {}
        with isolated():
            error = self._run()
        self.is_complete = error is None
        if self.is_complete:
            seen = self.seen.pointwise
            self.pointwise = {self.real[x]: bool(seen[x] - ARITHMETIC.keys()) for x in seen}
        else:
            self.reasons[self._failed()] = f"couldn't be inspected, nor what follows it: {error}"
            self.pointwise = dict.fromkeys(model.modules(), True)
        for module, reason in self._findings():
            self.reasons.setdefault(module, reason)

    def pointwise_sites(self, wrapped_apart: Container[nn.Module]) -> Iterator[Site]:
        """A wrapper for each module with pointwise code, except those that get one of their own."""
        for prefix, module in modules_of(self.model):
            if module in self.pointwise and module not in wrapped_apart:
                wrapper = PointwiseWrapper(has_functions=self.pointwise[module])
                yield Site(f"{prefix}forward", module, "forward", wrapper, {}, wraps=True)

    @abstractmethod
    def _prepare(self, root: Any) -> Callable[[], object]:
        """Wraps the twin as the model will be wrapped, and returns a call that inspects it once."""

    def _is_mask(self, x: Tensor) -> bool:
        return False

    def _run(self) -> Exception | None:
        twins = weightless_twin(self.model, self.dtype or torch.bfloat16)
        self.real = {twin: module for module, twin in reversed(twins.items())}
        self.seen = Inspection(self.real, self._is_mask)
        for module, twin in twins.items():
            if is_quantised(module) and hasattr(module, "out_features"):
                twin.forward = partial(_project_to_zeros, twin.out_features)
        try:
            run_once = self._prepare(twins[self.model])
            for training in (True, False):
                for twin in self.real:  # transformers' `train` would load Hub kernels
                    twin.training = training
                run_once()
        except Exception as error:  # whatever the model's code raises
            return error
        return None

    def _failed(self) -> nn.Module:
        return self.real[self.seen.stack[-1]] if self.seen.stack else self.model

    def _findings(self) -> Iterator[tuple[nn.Module, str]]:
        for twin in self.seen.random:
            yield self.real[twin], "draws random numbers in training, as dropout does"
        for twin, names in self.seen.unpromised.items():
            listed = ", ".join(sorted(names))
            yield self.real[twin], f"runs PyTorch's {listed}, whose bits may follow the batch"
        embeddings = {x for x in self.seen.ran if isinstance(x, nn.Embedding)}
        for twin in self.seen.uses_own_parameter | {
            x for x in embeddings if not patched_methods(x)
        }:
            if any(x.dtype is torch.float32 for x in self._rounded_parameters(self.real[twin])):
                yield self.real[twin], "uses a float32 parameter unrounded, unlike a 16-bit copy"

    def _rounded_parameters(self, module: nn.Module) -> Iterator[Tensor]:
        """Those of its own that the model's 16-bit copy holds in 16 bits."""
        return module.parameters(recurse=False)


def _project_to_zeros(width: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.new_zeros((*x.shape[:-1], width))
