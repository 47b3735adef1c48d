"""SwiGLU for the MLPs and experts of a transformers model."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from samebits.core.arguments import check_choice
from samebits.core.patching import (
    Patch,
    PatchError,
    Site,
    enclosing_kernel_sites,
    has_user_hooks,
    install,
    modules_of,
    stand_in_key,
)
from samebits.swiglu import packed_swiglu, swiglu
from samebits.swiglu.integrations._formula import gate_options, is_silu, mlp_options
from samebits.swiglu.integrations._products import (
    AwaitingUp,
    DeferredSilu,
    count_products,
    is_projection,
)

__all__ = ["patch"]

_SEPARATE, _PACKED = ("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj")
# The experts' other implementations have the activation inside their own kernels.
_IMPLEMENTATIONS = (None, "eager", "auto", "batched_mm", "grouped_mm", "deepgemm")


def patch(model: nn.Module, *, rounding: Literal["once", "eager"] = "once") -> Patch:
    """Makes a transformers model compute `silu(gate) * up` with `swiglu`, in MLPs and in experts.

    They are recognised by what they compute, whatever the model's family. A warning names any that
    is left as it is. `samebits.models.patch` makes a whole model exact.

    Args:
        model: a model, or any part of one.
        rounding: as for `swiglu`. `"eager"` stays closest to the unpatched model.

    Returns:
        A handle, whose `undo()` brings the model's own code back.

    Raises:
        PatchError: if the model has no such layer.
    """
    check_choice("rounding", rounding, ("once", "eager"))
    sites, left = _sites(model, rounding)
    sites += enclosing_kernel_sites(model, sites)
    handle = install(sites, wanted=f"SiLU-gated MLP or experts in {type(model).__name__}")
    if left:
        warnings.warn(
            f"swiglu's patch left {len(left)} gated modules as they are, since it found no "
            f"product in them that it can replace: {', '.join(left)}",
            stacklevel=2,
        )
    return handle


# Pickled models refer to the functions from here to `_await_up` by name.
def _separate(
    mlp: Any, *inputs: Tensor, projections: tuple[str, ...] = _SEPARATE, **keywords: Any
) -> Tensor:
    x, (gate, up, down) = _input(inputs, keywords), (getattr(mlp, name) for name in projections)
    return down(swiglu(gate(x), up(x), **keywords))


_separate_by_hidden_state = _separate


def _packed(
    mlp: Any, *inputs: Tensor, projections: tuple[str, ...] = _PACKED, **keywords: Any
) -> Tensor:
    x, (gate_up, down) = _input(inputs, keywords), (getattr(mlp, name) for name in projections)
    return down(packed_swiglu(gate_up(x), **keywords))


def _gate(experts: nn.Module, *inputs: Tensor, **keywords: Any) -> Tensor:
    gate_up = _input(inputs, keywords)
    return packed_swiglu(gate_up, **keywords)


def _deferring_silu(mlp: nn.Module, *args: Any, rounding: str, **kwargs: Any) -> Any:
    with DeferredSilu(partial(AwaitingUp, partial(_multiply, rounding=rounding))):
        return type(mlp).forward(mlp, *args, **kwargs)


def _await_up(activation: nn.Module, *inputs: Tensor, **keywords: Any) -> AwaitingUp | Tensor:
    gate = _input(inputs, keywords)
    if has_user_hooks(activation):  # they expect a tensor
        return nn.functional.silu(gate)
    return AwaitingUp(partial(_multiply, **keywords), gate)


def _multiply(gate: Tensor, up: Tensor, **options: Any) -> Tensor:
    if gate.dtype != up.dtype:  # under autocast, a float32 multiplier may have widened one
        gate, up = gate.float(), up.float()
    return swiglu(gate, up, **options)


def _input(inputs: tuple[Tensor, ...], keywords: dict[str, Any]) -> Tensor:
    """A method's one argument. Given by name, whatever that is, it comes before the options."""
    (x,) = inputs or (keywords.pop(next(iter(keywords))),)
    return x


class _Step(NamedTuple):
    """A site, for any module of one kind."""

    child: str | None  # None for the module itself
    method: str
    function: Callable[..., Any]
    options: dict[str, Any]


def _sites(model: nn.Module, rounding: str) -> tuple[list[Site], list[str]]:
    """The sites, and the names of the gated modules that aren't covered."""
    plans: dict[Hashable, tuple[list[_Step], bool]] = {}
    planned = []
    for prefix, module in modules_of(model):
        if _may_be_gated(module):
            if (key := stand_in_key(module)) not in plans:
                plans[key] = _plan(module)
            planned.append((prefix, module, *plans[key]))

    # A SiLU must go on returning tensors to its hooks, and to any parent that isn't planned for.
    other_parents = Counter(child for module in model.modules() for child in module.children())
    for _, module, steps, _ in planned:
        other_parents.subtract(getattr(module, step.child) for step in steps if step.child)

    sites, left = [], []
    for prefix, module, steps, complete in planned:
        for child, method, function, options in steps:
            owner = getattr(module, child) if child else module
            if child and (other_parents[owner] or has_user_hooks(owner)):
                complete = False
                continue
            if method == "_apply_gate":
                _check_implementation(prefix, module)
            name = f"{prefix}{child}.{method}" if child else prefix + method
            sites.append(Site(name, owner, method, function, options | {"rounding": rounding}))
        if not complete:
            left.append(prefix.removesuffix(".") or type(module).__name__)
    return sites, left


def _may_be_gated(module: nn.Module) -> bool:
    weights = [x for x in module.parameters(recurse=False) if x.ndim == 3]
    projections = [child for child in module.children() if is_projection(child)]
    return (len(weights) + len(projections) >= 2 or _is_named_gated(module)) and not (
        is_projection(module) or getattr(module, "has_gate", True) is False
    )


def _is_named_gated(module: nn.Module) -> bool:
    own = {*module._modules, *module._parameters}  # a wrapper would answer `hasattr` too
    return "down_proj" in own and not own.isdisjoint({"gate_proj", "gate_up_proj"})


def _plan(module: nn.Module) -> tuple[list[_Step], bool]:
    """What to replace in a module, and whether that leaves no SiLU-gated product behind."""
    if (options := mlp_options(module)) is not None:
        function = _separate if len(options["projections"]) == 3 else _packed
        if options["projections"] in (_SEPARATE, _PACKED):
            del options["projections"]
        return [_Step(None, "forward", function, options)], True

    options = gate_options(module) if hasattr(type(module), "_apply_gate") else None
    gate = [] if options is None else [_Step(None, "_apply_gate", _gate, options)]
    children = dict(module.named_children())
    silus = [name for name, child in children.items() if is_silu(child)]
    counts = {name: count_products(module, name, own_gate=not gate) for name in silus}
    steps = [_Step(name, "forward", _await_up, {}) for name, count in counts.items() if count]
    # The function is deferred throughout a forward, so no other MLP may be inside.
    if not silus and all(is_projection(x) or not x._modules for x in children.values()):
        counts[""] = count_products(module, None, own_gate=not gate)
        steps = [_Step(None, "forward", _deferring_silu, {})] if counts[""] else []
    if gate or steps:
        return steps + gate, bool(steps) or None not in counts.values()
    has_another_activation = not silus and not children.keys().isdisjoint(
        {"act_fn", "activation_fn"}
    )
    return [], has_another_activation or not _is_named_gated(module)


def _check_implementation(prefix: str, experts: nn.Module) -> None:
    implementation = getattr(getattr(experts, "config", None), "_experts_implementation", None)
    if implementation not in _IMPLEMENTATIONS:
        raise PatchError(
            f"{prefix}forward has nothing to replace under experts_implementation "
            f"{implementation!r}; choose one of {_IMPLEMENTATIONS[1:]}"
        )
