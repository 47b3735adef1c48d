"""Composes the patch of a transformer or a pipeline, and lists what it leaves."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from diffusers import ModelMixin
from torch import nn

from samebits.adaln.integrations.diffusers import patch as patch_blocks
from samebits.core.patching import (
    Patch,
    PatchError,
    Site,
    compose,
    install,
)
from samebits.models.diffusers.attention import is_attention, why_left
from samebits.models.diffusers.dry_run import DryRun
from samebits.models.diffusers.families import FAMILIES, Family, family_of
from samebits.models.diffusers.leaves import leaf_sites
from samebits.models.diffusers.transformer import TransformerWrapper, check_setup
from samebits.models.handle import ModelPatch, OnUncovered, report
from samebits.models.leaves import FOREIGN, QUANTISED, has_foreign_forward, is_quantised
from samebits.models.watch import Watch, start_watching


def cover(
    model: Any,
    *,
    dtype: torch.dtype | None,
    on_uncovered: OnUncovered,
    reported: frozenset[str] | None = None,
) -> ModelPatch:
    """With `reported` it extends an earlier patch, which has told the user of those names."""
    models = _diffusers_models(model)
    families = {x: family for x in models if (family := family_of(x)) is not None}
    if not families:
        raise PatchError(
            f"nothing to replace: found no {', '.join(FAMILIES)} in {type(model).__name__}"
        )
    uncovered = {
        path: f"is a {type(x).__name__}, which this patch doesn't know"
        for x, path in models.items()
        if x not in families and "vae" not in path
    }

    def patch_one(transformer: nn.Module, family: Family) -> Patch:
        check_setup(transformer)
        fuses = family.fuses_norms and reported is None
        return compose(
            *([partial(patch_blocks, transformer, round_weights=True)] if fuses else []),
            lambda: install(leaf_sites(transformer, family, dtype), wanted="known layer"),
            partial(forwards, transformer, family),
        )

    def forwards(transformer: nn.Module, family: Family) -> Patch:
        run = DryRun(transformer, family, dtype)
        reasons = run.reasons | dict(_plain_reasons(transformer, family))
        uncovered.update(_by_name(transformer, models[transformer], reasons))
        sites = list(run.pointwise_sites({transformer}))
        if reported is None:  # an extension is undone with this, so it can't hold it itself
            known = frozenset(_by_name(transformer, "", reasons))
            extend = partial(cover, dtype=dtype, on_uncovered=on_uncovered, reported=known)
            watch = Watch(transformer, extend, on_uncovered)
            sites.append(_transformer_site(transformer, run, watch))
        return install(sites, wanted="model") if sites else Patch({})

    def tell() -> Patch:
        report({x: uncovered[x] for x in uncovered if x not in (reported or ())}, on_uncovered)
        return Patch({})

    handle = compose(*(partial(patch_one, *x) for x in families.items()), tell, kind=ModelPatch)
    assert isinstance(handle, ModelPatch)
    handle.uncovered = uncovered
    start_watching(((x, models[x]) for x in families), handle if reported is None else None)
    return handle


def _diffusers_models(model: Any) -> dict[nn.Module, str]:
    """The outermost ones in a module or a pipeline, with their paths."""
    if isinstance(model, ModelMixin):
        return {model: ""}
    children = model._modules if isinstance(model, nn.Module) else model.components
    return {
        found: f"{name}.{path}" if path else name
        for name, child in children.items()
        if isinstance(child, nn.Module)
        for found, path in _diffusers_models(child).items()
    }


def _by_name(transformer: nn.Module, path: str, reasons: dict[nn.Module, str]) -> dict[str, str]:
    named = transformer.named_modules(prefix=path)
    return {name or type(x).__name__: reasons[x] for name, x in named if x in reasons}


def _plain_reasons(transformer: nn.Module, family: Family) -> Iterator[tuple[nn.Module, str]]:
    """Those that a twin can't show."""
    positions = family.positions_in(transformer)
    for module in transformer.modules():
        if is_quantised(module):
            yield module, QUANTISED
        elif module not in (transformer, positions) and has_foreign_forward(module):
            yield module, FOREIGN
        elif is_attention(module) and (reason := why_left(module, family)) is not None:
            yield module, reason


def _transformer_site(transformer: nn.Module, run: DryRun, watch: Watch) -> Site:
    has_functions = run.pointwise.get(transformer, False)
    wrapper = TransformerWrapper(
        transformer, dtype=run.dtype, has_functions=has_functions, watch=watch
    )
    return Site("forward", transformer, "forward", wrapper, {}, wraps=True)
