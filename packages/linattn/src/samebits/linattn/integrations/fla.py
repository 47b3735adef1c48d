"""Puts `samebits.linattn.fla` in the place of FLA's own delta-rule functions."""

import gc

from torch import nn

from samebits.core.patching import Patch, Site, function_site, install
from samebits.linattn import fla

__all__ = ["patch"]


def patch() -> Patch:
    """Makes FLA's functions for GDN, KDA and GDN-2 run samebits' kernels, in this whole process.

    It replaces the `chunk_` and `fused_recurrent_` form of each. That reaches modules that imported
    them by name, and layers that keep one as an attribute, as Megatron's do. For a transformers
    model, use `samebits.linattn.integrations.transformers.patch` instead.

    Returns:
        A handle, whose `undo()` brings FLA's functions back.
    """
    sites = [
        function_site(f"fla.ops.{rule}", f"{form}_{rule}", getattr(fla, f"{form}_{rule}"))
        for rule in ("gated_delta_rule", "kda", "gdn2")
        for form in ("chunk", "fused_recurrent")
    ]
    handle = install(sites, wanted="delta rule in fla.ops")
    _reach_built_layers(sites)
    return handle


def _reach_built_layers(sites: list[Site]) -> None:
    """Gives layers that exist the replacements, as layers that are built from here on get them.

    Nothing has to be put back: once the patch is undone, a replacement calls FLA's function.
    """
    replacements = [getattr(site.owner, site.attribute) for site in sites]
    by_original = {id(each.__wrapped__): each for each in replacements}
    for layer in gc.get_objects():
        if issubclass(type(layer), nn.Module):  # `isinstance` would wake lazy objects
            for name, value in list(vars(layer).items()):
                # It may be the replacement of an earlier patch.
                kept = value.__wrapped__ if type(value) is type(replacements[0]) else value
                if id(kept) in by_original:
                    vars(layer)[name] = by_original[id(kept)]
