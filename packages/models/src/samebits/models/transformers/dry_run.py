"""Runs a weightless twin of a transformers model, with its leaves already replaced."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from samebits.core.patching import Site, install
from samebits.models.dry_run import DryRunBase
from samebits.models.transformers.attention import INSPECTED
from samebits.models.transformers.backbone import BackboneWrapper, backbones_of
from samebits.models.transformers.masks import UnsupportedAttentionError, is_layout

_MASK = ((0, 1, 1, 1),)


class _InspectingWrapper(BackboneWrapper):
    marker: dict[str, Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs, **self.marker)


class DryRun(DryRunBase):
    """`attends` says whether the model can take our attention."""

    attends = True

    @property
    def divide_logits(self) -> set[nn.Module]:
        """The modules whose division of float32 values isn't a product with the reciprocal."""
        return {self.real[x] for x in self.seen.divides_float32}

    def _run(self) -> Exception | None:
        error = super()._run()
        if error is None:
            return None
        self.reasons[self._failed()] = f"keeps its own attention, since {error}"
        self.attends = False
        return super()._run()

    def _is_mask(self, x: Tensor) -> bool:
        return is_layout(x)

    def _prepare(self, root: Any) -> Callable[[], object]:
        self._attended: list[nn.Module] = []
        self._marker = {INSPECTED: self._attended} if self.attends else {}
        outermost = next((x for x in root.modules() if isinstance(x, PreTrainedModel)), None)
        if outermost is None or not backbones_of(root):
            raise TypeError("it holds no transformers model that takes tokens and positions")
        install(self._wrappers(root), wanted="model")
        return partial(self._run_once, outermost)

    def _wrappers(self, root: nn.Module) -> Iterator[Site]:
        for name, backbone in backbones_of(root):
            options: Any = {"dtype": self.dtype, "attends": self.attends, "has_functions": False}
            wrapper = _InspectingWrapper(root, backbone, **options, watch=None)
            wrapper.marker = self._marker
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
        if self.attends and len(self.seen.lookups) > 1 and not model.training:
            self._check_learned_positions(model, arguments)

    def _check_learned_positions(self, model: Any, arguments: dict[str, Any]) -> None:
        """Given a mask, the patch counts positions from 0. RoBERTa's own start further on."""
        self._marker.clear()  # attention has been inspected, which takes a mask
        ids, lookups = torch.full((1, 2), 2), []
        for mask in (None, torch.ones_like(ids)):
            self.seen.run(partial(model, input_ids=ids, **arguments | {"attention_mask": mask}))
            lookups.append([x.flatten().tolist() for x in self.seen.lookups])
        if lookups[0] != lookups[1]:
            raise UnsupportedAttentionError("its positions don't start at 0")

    def _findings(self) -> Iterator[tuple[nn.Module, str]]:
        yield from super()._findings()
        for twin in self.seen.ran if self.is_complete else ():
            for child in twin.children():
                if isinstance(child, PreTrainedModel) and child not in self.seen.ran:
                    yield self.real[child], "doesn't run on text, so it wasn't inspected"
