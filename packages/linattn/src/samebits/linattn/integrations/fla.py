"""Puts `samebits.linattn.fla` in the place of FLA's own delta-rule functions."""

from samebits.core.patching import Patch, function_site, install
from samebits.linattn import fla

__all__ = ["patch"]


def patch() -> Patch:
    """Replaces `chunk_` and `fused_recurrent_` of GDN, KDA and GDN-2 in this process.

    Modules that imported them by name follow. transformers hides them in closures, and has its own
    patch.
    """
    sites = [
        function_site(f"fla.ops.{rule}", f"{form}_{rule}", getattr(fla, f"{form}_{rule}"))
        for rule in ("gated_delta_rule", "kda", "gdn2")
        for form in ("chunk", "fused_recurrent")
    ]
    return install(sites, wanted="delta rule in fla.ops")
