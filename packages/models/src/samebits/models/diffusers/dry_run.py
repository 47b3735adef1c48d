"""Runs a weightless twin of a diffusers transformer, with its leaves already replaced."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samebits.core.patching import Site, install
from samebits.models.diffusers.attention import is_attention
from samebits.models.diffusers.families import Family, is_kept_in_float32
from samebits.models.diffusers.transformer import TransformerWrapper
from samebits.models.dry_run import DryRunBase


class DryRun(DryRunBase):
    def __init__(self, transformer: nn.Module, family: Family, dtype: torch.dtype | None) -> None:
        self.family = family
        super().__init__(transformer, dtype)

    def _prepare(self, root: Any) -> Callable[[], object]:
        # Another processor may keep state or need more inputs, and is listed without a run.
        for twin in filter(is_attention, self.real):
            twin.forward = partial(self.family.attend, twin)
        wrapper = TransformerWrapper(root, dtype=self.dtype, has_functions=False, watch=None)
        install([Site("forward", root, "forward", wrapper, {})], wanted="model")
        return partial(self._run_once, root)

    @torch.no_grad()  # so that it passes by checkpointing
    def _run_once(self, root: Any) -> None:
        self.seen.run(partial(root, **self.family.inputs(root.config)))

    def _findings(self) -> Iterator[tuple[nn.Module, str]]:
        positions = self.family.positions_in(self.model)
        return (finding for finding in super()._findings() if finding[0] is not positions)

    def _rounded_parameters(self, module: nn.Module) -> Iterator[Tensor]:
        for name, parameter in module.named_parameters(recurse=False):
            if not is_kept_in_float32(self.model, name):
                yield parameter
