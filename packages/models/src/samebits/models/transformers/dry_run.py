"""Runs a weightless twin of a transformers model, with its leaves already replaced."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from samebits.core.patching import Site, install, isolated
from samebits.models.inspection import Inspection
from samebits.models.leaves import is_quantised
from samebits.models.pointwise import ARITHMETIC
from samebits.models.transformers.attention import INSPECTED
from samebits.models.transformers.backbone import BackboneWrapper, backbones_of
from samebits.models.transformers.masks import UnsupportedAttentionError, is_layout
from samebits.models.twin import weightless_twin

_MASK = ((0, 1, 1, 1),)


class _InspectingWrapper(BackboneWrapper):
    attended: list[nn.Module]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        marker = {INSPECTED: self.attended} if self.attends else {}
        return super().__call__(*args, **kwargs, **marker)


class DryRun:
    """What a model's modules do outside our operators, in training and in evaluation.

    Attributes:
        attends: whether the model can take our attention.
        reasons: why each module may still drift.
        pointwise: the modules with pointwise code, and whether that has more than arithmetic.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        self.model, self.dtype = model, dtype
        self.reasons: dict[nn.Module, str] = {}
        self.attends = True
        with isolated():
            error = self._run()
            if error is not None:
                self.reasons[self._failed()] = f"keeps its own attention, since {error}"
                self.attends = False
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

    def _run(self) -> Exception | None:
        twins = weightless_twin(self.model, self.dtype or torch.bfloat16)
        self.real = {twin: module for module, twin in twins.items()}
        self._attended: list[nn.Module] = []
        self.seen, root = Inspection(self.real, is_layout), twins[self.model]
        for module, twin in twins.items():
            if is_quantised(module) and hasattr(module, "out_features"):
                twin.forward = partial(_project_to_zeros, twin.out_features)
        try:
            outermost = next((x for x in root.modules() if isinstance(x, PreTrainedModel)), None)
            if outermost is None or not backbones_of(root):
                raise TypeError("it holds no transformers model that takes tokens and positions")
            install(self._wrappers(root), wanted="model")
            for training in (True, False):
                for twin in self.real:  # transformers' `train` would load Hub kernels
                    twin.training = training
                self._run_once(outermost)
        except Exception as error:  # whatever the model's code raises
            return error
        return None

    def _wrappers(self, root: nn.Module) -> Iterator[Site]:
        for name, backbone in backbones_of(root):
            options: Any = {"dtype": self.dtype, "attends": self.attends, "has_functions": False}
            wrapper = _InspectingWrapper(root, backbone, **options, watch=None)
            wrapper.attended = self._attended
            yield Site(name, backbone, "forward", wrapper, {})

    def _run_once(self, model: Any) -> None:
        mask = torch.tensor(_MASK)
        arguments = {"attention_mask": mask, "use_cache": False, "return_dict": True}
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            arguments["output_router_logits"] = False  # hooks collect them, and a twin has none
        self.seen.run(partial(model, input_ids=torch.zeros_like(mask), **arguments))
        others = self.seen.reads_mask - {*self._attended} - {x for _, x in backbones_of(model)}
        if self.attends and (others or not self._attended):
            self.seen.stack += others
            raise UnsupportedAttentionError("it doesn't call transformers' registry as others do")

    def _failed(self) -> nn.Module:
        return self.real[self.seen.stack[-1]] if self.seen.stack else self.model

    def _findings(self) -> Iterator[tuple[nn.Module, str]]:
        for twin in self.seen.random:
            yield self.real[twin], "draws random numbers in training, as dropout does"
        for twin, names in self.seen.unpromised.items():
            listed = ", ".join(sorted(names))
            yield self.real[twin], f"runs PyTorch's {listed}, whose bits may follow the batch"
        for twin in self.seen.uses_own_parameter:
            if any(x.dtype is torch.float32 for x in self.real[twin].parameters(recurse=False)):
                yield self.real[twin], "uses a float32 parameter unrounded, unlike a 16-bit copy"
        for twin in self.seen.ran if self.is_complete else ():
            for child in twin.children():
                if isinstance(child, PreTrainedModel) and child not in self.seen.ran:
                    yield self.real[child], "doesn't run on text, so it wasn't inspected"


def _project_to_zeros(width: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.new_zeros((*x.shape[:-1], width))
