"""Composes a model's patch, and lists what it leaves."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

from samebits.core.patching import (
    Patch,
    PatchError,
    Site,
    compose,
    install,
    modules_of,
)
from samebits.linattn.integrations.transformers import is_patched_layer
from samebits.linattn.integrations.transformers import patch as patch_delta_rules
from samebits.models.handle import ModelPatch, OnUncovered, report
from samebits.models.leaves import FOREIGN, QUANTISED, has_foreign_forward, is_quantised
from samebits.models.trainers import imported_trainers, patch_trainer, scores_tokens
from samebits.models.transformers.backbone import BackboneWrapper, backbones_of
from samebits.models.transformers.delta_rule import delta_rule_sites
from samebits.models.transformers.dry_run import DryRun
from samebits.models.transformers.leaves import leaf_sites
from samebits.models.watch import Watch, start_watching
from samebits.swiglu.integrations.transformers import patch as patch_mlps


def cover(
    model: nn.Module,
    *,
    dtype: torch.dtype | None,
    on_uncovered: OnUncovered,
    reported: frozenset[str] | None = None,
) -> ModelPatch:
    """With `reported` it extends an earlier patch, which has told the user of those names."""
    names = {x: prefix[:-1] or type(model).__name__ for prefix, x in modules_of(model)}
    uncovered: dict[str, str] = {}

    def trainer(name: str) -> Patch:
        try:
            return patch_trainer(name)
        except PatchError as error:
            if scores_tokens(name):
                uncovered[name] = f"its log-probs round differently from the model's: {error}"
            return Patch({})

    def forwards() -> Patch:
        run = DryRun(model, dtype)
        reasons = run.reasons | dict(_plain_reasons(model, run))
        uncovered.update((name, reasons[x]) for x, name in names.items() if x in reasons)
        report({x: uncovered[x] for x in uncovered if x not in (reported or ())}, on_uncovered)
        wrapped_apart = {x for _, x in backbones_of(model)} | {*filter(is_patched_layer, names)}
        sites = [*delta_rule_sites(model), *run.pointwise_sites(wrapped_apart)]
        if reported is None:  # an extension is undone with these, so it can't hold them itself
            extend = partial(
                cover, dtype=dtype, on_uncovered=on_uncovered, reported=frozenset(uncovered)
            )
            sites += _backbone_sites(model, run, Watch(model, extend, on_uncovered))
        return install(sites, wanted="model") if sites else Patch({})

    handle = compose(
        *(partial(_where_possible, patch, model) for patch in (patch_mlps, patch_delta_rules)),
        lambda: install(leaf_sites(model, dtype), wanted=f"known layer in {type(model).__name__}"),
        *(partial(trainer, name) for name in imported_trainers()),
        forwards,
        kind=ModelPatch,
    )
    assert isinstance(handle, ModelPatch)
    handle.uncovered = uncovered
    start_watching(((x, "") for _, x in backbones_of(model)), handle if reported is None else None)
    return handle


def _where_possible(patch: Callable[[nn.Module], Patch], model: nn.Module) -> Patch:
    """The dry run finds whatever an operator's own patch leaves or refuses."""
    with ExitStack() as stack, suppress(PatchError), warnings.catch_warnings(action="ignore"):
        # Its probes run the model's own code, which logs advice on kernels that we replace.
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        return patch(model)
    return Patch({})


def _plain_reasons(model: nn.Module, run: DryRun) -> Iterator[tuple[nn.Module, str]]:
    """Those that a twin can't show."""
    for module in model.modules():
        head = getattr(module, "get_output_embeddings", lambda: None)()
        if is_quantised(module):
            yield module, QUANTISED
        elif head is None and module is not model and has_foreign_forward(module):
            yield module, FOREIGN
        elif head is not None and len({x.dtype for x in head.parameters()}) > 1:
            yield head, "has an adapter of another type, whose rounding follows autocast"
        elif head is not None and imported_trainers():
            if run.pointwise.get(module) and run.is_complete:
                yield module, "caps its logits, which a trainer's fused head rounds differently"
            elif module in run.divide_logits:
                yield module, "divides its logits, where a trainer's fused head multiplies"
            bias = getattr(head, "bias", None)
            if isinstance(bias, nn.Parameter) and bias.dtype is torch.float32:
                yield head, "has a float32 bias, which a trainer's fused head doesn't round"


def _backbone_sites(model: nn.Module, run: DryRun, watch: Watch) -> Iterator[Site]:
    options: dict[str, Any] = {"dtype": run.dtype, "attends": run.attends, "watch": watch}
    for name, module in backbones_of(model):
        has_functions = run.pointwise.get(module, False)
        wrapper = BackboneWrapper(model, module, has_functions=has_functions, **options)
        yield Site(f"{name}.forward", module, "forward", wrapper, {}, wraps=True)
