"""Modulation and gated residuals for the blocks of a diffusers transformer."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from samebits.adaln.checks import check_orders
from samebits.adaln.integrations import _blocks, _probes
from samebits.adaln.ops import GradOrder, Rounding
from samebits.core.patching import (
    Patch,
    PatchError,
    Site,
    child_sites,
    install,
    known_digest,
    modules_of,
    stand_in_key,
    unwrapped,
)

__all__ = ["patch"]

_Probe = Callable[[nn.Module], bool]


class _Layout(NamedTuple):
    function: Callable[..., object]
    norms: tuple[str, ...]  # the children that it fuses
    digest: str | None = None  # of a block's forward, which is rewritten whole
    probes: tuple[tuple[str, _Probe], ...] = ()  # for the other methods that it stands for


def _modulated_norm(function: Callable[..., object], tables: int) -> _Layout:
    probe = partial(_probes.is_modulated_norm, function=function, tables=tables)
    return _Layout(function, ("norm",), probes=(("forward", probe),))


_BLOCKS = {
    "QwenImageTransformerBlock": _Layout(
        _blocks.qwen_image,
        ("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"),
        "7d11d789a05c",
        (("_modulate", _probes.modulates_as_qwen_image),),
    ),
    "MiniMaxH3TransformerBlock": _Layout(_blocks.minimax_h3, ("norm1", "norm2"), "57e2616b9f5c"),
    "FluxTransformerBlock": _Layout(_blocks.flux, ("norm2", "norm2_context"), "fdc9f3e9be89"),
    "FluxSingleTransformerBlock": _Layout(_blocks.flux_single, (), "0a93e2fa6115"),
    "WanTransformerBlock": _Layout(_blocks.wan, ("norm1", "norm3"), "3b8f3c2431ce"),
}
_NORMS = {
    "AdaLayerNormZero": _modulated_norm(_blocks.norm_zero, tables=6),
    "AdaLayerNormZeroSingle": _modulated_norm(_blocks.norm_zero_single, tables=3),
    "AdaLayerNormContinuous": _modulated_norm(_blocks.norm_continuous, tables=2),
    "MiniMaxH3AdaLayerNormOut": _modulated_norm(_blocks.minimax_h3_out, tables=2),
}
# MiniMax-H3-Image has copies under its own names.
_BLOCKS["MiniMaxH3ImageTransformerBlock"] = _BLOCKS["MiniMaxH3TransformerBlock"]
_NORMS["MiniMaxH3ImageAdaLayerNormOut"] = _NORMS["MiniMaxH3AdaLayerNormOut"]


def patch(
    model: nn.Module,
    *,
    rounding: Rounding = "once",
    grad_order: GradOrder = "tiled",
    round_weights: bool = False,
) -> Patch:
    """Makes a diffusers transformer run its modulated norms and gated residuals on adaln's kernels.

    It knows the blocks of Qwen-Image, MiniMax-H3, Flux and Wan. Their attention and projections
    stay as they are: `samebits.models.patch` makes a whole transformer exact.

    Args:
        model: a pipeline's transformer, or one block.
        rounding: as for `adaln`. `"eager"` stays closest to the unpatched model.
        grad_order: as for `adaln`.
        round_weights: whether to round the norms' weights to the tokens' type, so that float32
            masters under autocast equal their 16-bit copy. Only MiniMax-H3's norms have weights.

    Returns:
        A handle, whose `undo()` brings the model's own code back.

    Raises:
        PatchError: if the model has no such block, or one whose code the patch doesn't know.
    """
    check_orders(rounding, grad_order)
    options: dict[str, Any] = {"rounding": rounding, "grad_order": grad_order}
    # A second patch needs equal options, so this one is left out where it changes nothing.
    if round_weights and _has_weighted_norms(model):
        options["round_weights"] = True
    # Other families have these norms too, and replacing only those would pass for success.
    sites = _sites(model, _BLOCKS, options)
    sites += _sites(model, _NORMS, options) if sites else []
    return install(sites, wanted=f"{', '.join(_BLOCKS)} in {type(model).__name__}")


def _known(
    model: nn.Module, layouts: dict[str, _Layout]
) -> Iterator[tuple[str, nn.Module, _Layout]]:
    for prefix, module in modules_of(model):
        # By name, since a version of diffusers may lack a family; sharding makes subclasses.
        names = [cls.__name__ for cls in type(module).__mro__ if cls.__name__ in layouts]
        if names:
            yield prefix, module, layouts[names[0]]


def _has_weighted_norms(model: nn.Module) -> bool:
    known = _known(model, _BLOCKS | _NORMS)
    norms = (getattr(module, name) for _, module, layout in known for name in layout.norms)
    return any(list(norm.parameters()) for norm in norms)


def _sites(model: nn.Module, layouts: dict[str, _Layout], options: dict[str, Any]) -> list[Site]:
    sites: list[Site] = []
    passed: set[Hashable] = set()

    def check(name: str, module: nn.Module, probe: _Probe, wanted: str) -> None:
        key = probe, stand_in_key(module)
        if key not in passed and not probe(module):
            raise PatchError(f"{name} has an unknown layout: {wanted}")
        passed.add(key)

    for prefix, module, layout in _known(model, layouts):
        if layout.digest is not None:
            known_digest(f"{prefix}forward", type(module), "forward", [layout.digest])
        for method, probe in layout.probes:
            check(prefix + method, module, probe, "it doesn't compute what this patch would")
        for name in layout.norms:
            for norm in unwrapped(getattr(module, name)):
                wanted = (
                    f"it must compute a LayerNorm or an RMSNorm with an eps and no bias, got {norm}"
                )
                check(prefix + name, norm, _probes.is_plain_norm, wanted)
            sites += child_sites(f"{prefix}{name}.", getattr(module, name))
        sites.append(Site(f"{prefix}forward", module, "forward", layout.function, options))
    return sites
