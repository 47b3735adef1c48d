"""Which of a model's modules a patch may replace, and the sites that replace them."""

from collections.abc import Callable, Hashable, Iterable

import torch
from torch import nn

from samebits.core.patching import (
    Site,
    enclosing_kernel_sites,
    modules_of,
    patched_methods,
    runs_own_code,
    stand_in_key,
)
from samebits.models.parts.part import Part

QUANTISED = "has quantised weights, so it keeps its own kernels"
FOREIGN = "has a forward from other code, which is left as it is"


def is_quantised(module: nn.Module) -> bool:
    return any(
        x.element_size() < 2
        or not x.is_floating_point()
        or hasattr(x, "quant_state")  # bitsandbytes may store its bytes as floats
        or not (type(x.data) is torch.Tensor or hasattr(x, "device_mesh"))
        for x in module.parameters(recurse=False)
    )


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether other code has taken its place, and doesn't pass calls on to a patch."""
    return not runs_own_code(module, "forward") and "forward" not in patched_methods(module)


def recognise(
    model: nn.Module,
    at_sight: Callable[[nn.Module], Part | None],
    by_probe: Callable[[nn.Module], Part | None],
) -> dict[nn.Module, Part | None]:
    """The part of each module that may be replaced. Of childless ones, one of a kind is probed."""
    probed: dict[Hashable, Part | None] = {}
    parts: dict[nn.Module, Part | None] = {}
    for module in _replaceable(model):
        part = at_sight(module)
        if part is None and not module._modules:
            if (key := stand_in_key(module)) not in probed:
                probed[key] = by_probe(module)
            part = probed[key]
        parts[module] = part
    return parts


def part_sites(
    model: nn.Module, parts: dict[nn.Module, Part | None], dtype: torch.dtype | None
) -> list[Site]:
    sites = [
        Site(f"{prefix}forward", module, "forward", part.function, part.options | {"dtype": dtype})
        for prefix, module in modules_of(model)
        if (part := parts.get(module)) is not None
    ]
    return sites + enclosing_kernel_sites(model, sites)


def _replaceable(model: nn.Module) -> Iterable[nn.Module]:
    return (x for x in model.modules() if not is_quantised(x) and not has_foreign_forward(x))
