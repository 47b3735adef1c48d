"""Modulation and gated residuals for the blocks of a diffusers transformer."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from samebits.adaln.checks import check_orders
from samebits.adaln.integrations import _blocks
from samebits.adaln.ops import GradOrder, Rounding
from samebits.core.patching import Patch, PatchError, Site, install, known_digest, modules_of

__all__ = ["patch"]


class _Layout(NamedTuple):
    function: Callable[..., object]
    digests: dict[str, str]  # of the methods that it stands for
    norms: tuple[str, ...]  # the children that it computes without calling them


_BLOCKS = {
    "QwenImageTransformerBlock": _Layout(
        _blocks.qwen_image,
        {"forward": "7d11d789a05c", "_modulate": "bd9b638ed2d8"},
        ("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"),
    ),
    "MiniMaxH3TransformerBlock": _Layout(
        _blocks.minimax_h3, {"forward": "57e2616b9f5c"}, ("norm1", "norm2")
    ),
    "FluxTransformerBlock": _Layout(
        _blocks.flux, {"forward": "fdc9f3e9be89"}, ("norm2", "norm2_context")
    ),
    "FluxSingleTransformerBlock": _Layout(_blocks.flux_single, {"forward": "0a93e2fa6115"}, ()),
    "WanTransformerBlock": _Layout(_blocks.wan, {"forward": "3b8f3c2431ce"}, ("norm1", "norm3")),
}
_NORMS = {
    "AdaLayerNormZero": _Layout(_blocks.norm_zero, {"forward": "9eba45fecd8d"}, ("norm",)),
    "AdaLayerNormZeroSingle": _Layout(
        _blocks.norm_zero_single, {"forward": "118cbd58ae44"}, ("norm",)
    ),
    "AdaLayerNormContinuous": _Layout(
        _blocks.norm_continuous, {"forward": "e726ac101e2e"}, ("norm",)
    ),
    "MiniMaxH3AdaLayerNormOut": _Layout(
        _blocks.minimax_h3_out, {"forward": "62a1daa56aee"}, ("norm",)
    ),
}
# MiniMax-H3-Image has copies under its own names.
_BLOCKS["MiniMaxH3ImageTransformerBlock"] = _BLOCKS["MiniMaxH3TransformerBlock"]
_NORMS["MiniMaxH3ImageAdaLayerNormOut"] = _NORMS["MiniMaxH3AdaLayerNormOut"]


def patch(
    model: nn.Module, *, rounding: Rounding = "once", grad_order: GradOrder = "tiled"
) -> Patch:
    """Replaces the modulated norms and gated residuals of Qwen-Image, MiniMax-H3, Flux or Wan.

    Args:
        model: a pipeline's transformer, or one block.
        rounding, grad_order: as for `adaln`. "eager" stays closest to the unpatched model.
    """
    check_orders(rounding, grad_order)
    options: dict[str, str] = {"rounding": rounding, "grad_order": grad_order}
    # Other families have these norms too, and replacing only those would pass for success.
    sites = _sites(model, _BLOCKS, options)
    sites += _sites(model, _NORMS, options) if sites else []
    return install(sites, wanted=f"{', '.join(_BLOCKS)} in {type(model).__name__}")


def _sites(model: nn.Module, layouts: dict[str, _Layout], options: dict[str, str]) -> list[Site]:
    sites = []
    for prefix, module in modules_of(model):
        # By name, since a version of diffusers may lack a family; sharding makes subclasses.
        names = [cls.__name__ for cls in type(module).__mro__ if cls.__name__ in layouts]
        if not names:
            continue
        layout = layouts[names[0]]
        for method, digest in layout.digests.items():
            known_digest(prefix + method, type(module), method, [digest])
        for name in layout.norms:
            norm = getattr(module, name)
            plain = isinstance(norm, nn.LayerNorm | nn.RMSNorm) and norm.eps is not None
            if not plain or getattr(norm, "bias", None) is not None:
                raise PatchError(
                    f"{prefix}{name} has an unknown layout: it must be a LayerNorm or an RMSNorm "
                    f"with an eps and no bias, got {norm}"
                )
        sites.append(Site(f"{prefix}forward", module, "forward", layout.function, options))
    return sites
