"""Recognises a method that computes one of `swiglu`'s formulas and nothing else."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from samebits.core.patching import Stub, computes, isolated, stand_in
from samebits.swiglu import oracle
from samebits.swiglu.integrations._products import is_projection

_ROWS, _HIDDEN, _INNER = (2, 32), 24, 40  # of the probe
_FEW_ROWS = (1, 4)
_DEFAULTS = {"alpha": 1.0, "up_offset": 0.0, "limit": None}


def mlp_options(mlp: nn.Module) -> dict[str, Any] | None:
    """The options, with its `projections`' names, if a forward is `down(swiglu(gate(x), up(x)))`.

    There are two names if one projection gives both gate and up.
    """
    names = [name for name, child in mlp.named_children() if _has_weights(child)]
    if len(names) not in (2, 3) or len(inspect.signature(type(mlp).forward).parameters) != 2:
        return None
    for order in permutations(names):
        if len({getattr(getattr(mlp, name), "out_features", None) for name in order[:-1]}) > 1:
            continue  # their product broadcasts
        for layout in [{}] if len(names) == 3 else [{}, {"interleaved": True}]:
            width = _INNER if len(names) == 3 else 2 * _INNER
            stubs = dict.fromkeys(order, (*_ROWS, width)) | {order[-1]: (*_ROWS, _HIDDEN)}
            for options in _candidates(mlp, partial(_evaluate_mlp, mlp, order, layout)):
                options |= layout | {"projections": order}
                twin = partial(_mlp, **options)
                if computes(mlp, twin, [(*_ROWS, _HIDDEN)], stubs=stubs, pointwise=True):
                    return options if _holds_at_own_widths(mlp, twin, order) else None
    return None


def _holds_at_own_widths(mlp: nn.Module, twin: Callable[..., Any], order: tuple[str, ...]) -> bool:
    """A slice or a mask of the channels may lie past the probe's widths."""
    projections = {name: getattr(mlp, name) for name in order}
    if not all(map(is_projection, projections.values())):
        return True
    stubs = {name: (*_FEW_ROWS, child.out_features) for name, child in projections.items()}
    return computes(mlp, twin, [(*_FEW_ROWS, projections[order[0]].in_features)], stubs=stubs)


def gate_options(experts: nn.Module) -> dict[str, Any] | None:
    """The options, if `experts._apply_gate` is `packed_swiglu`."""
    inputs = [(math.prod(_ROWS), 2 * _INNER)]
    for layout in ({}, {"interleaved": True}):
        for options in _candidates(experts, partial(_evaluate_gate, experts, layout)):
            options |= layout
            twin = partial(_gate, **options)
            if computes(experts, twin, inputs, method="_apply_gate", pointwise=True):
                return options
    return None


def is_silu(module: nn.Module) -> bool:
    if next(module.children(), None) is not None or _has_weights(module):
        return False
    return computes(module, lambda _, x: nn.functional.silu(x), [(*_ROWS, _INNER)], pointwise=True)


def _has_weights(module: nn.Module) -> bool:
    return hasattr(module, "in_features") or any(True for _ in module.parameters())


def _gate(_: nn.Module, gate_up: Tensor, **options: Any) -> Tensor:
    return oracle.packed_swiglu(gate_up, **options)


def _mlp(mlp: nn.Module, x: Tensor, projections: tuple[str, ...], **options: Any) -> Tensor:
    *first, down = (getattr(mlp, name) for name in projections)
    if len(first) == 1:
        return down(oracle.packed_swiglu(first[0](x), **options))
    return down(oracle.swiglu(first[0](x), first[1](x), **options))


def _pair(gate: float, up: float, interleaved: bool = False) -> Tensor:
    pair = torch.tensor([gate, up], dtype=torch.float64)
    return pair.repeat(_INNER) if interleaved else pair.repeat_interleave(_INNER)


def _evaluate_gate(experts: nn.Module, layout: dict[str, bool], gate: float, up: float) -> Tensor:
    twin = stand_in(experts, {}, training=False)
    return type(twin)._apply_gate(twin, _pair(gate, up, **layout)[None])


def _evaluate_mlp(
    mlp: nn.Module, order: tuple[str, ...], layout: dict[str, bool], gate: float, up: float
) -> Tensor:
    """What the last projection is given when the others return these values."""
    x = torch.zeros(1, 1, _HIDDEN, dtype=torch.float64)
    outputs = *_pair(gate, up, **layout)[None, None].chunk(len(order) - 1, -1), x
    stubs = dict(zip(order, map(Stub, outputs), strict=True))
    stand_in(mlp, stubs, training=False)(x)
    return stubs[order[-1]].arguments[0]


def _candidates(
    module: nn.Module, evaluate: Callable[[float, float], Tensor]
) -> list[dict[str, Any]]:
    """Solves for the formula's constants from three of its values. A probe must confirm them."""
    gate, step, huge = 2.0**-4, 2.0**-4, 2.0**60  # the small ones are below any limit
    try:
        with isolated():
            at_zero, at_step, at_huge = (
                float(evaluate(gate, up).flatten()[0]) for up in (0.0, step, huge)
            )
        activated = (at_step - at_zero) / step
        alpha = -math.log(gate / activated - 1) / gate
    except Exception:  # it is some other kind of module
        return []
    limit = (at_huge - at_zero) / activated
    options: dict[str, Any] = {
        "alpha": _exact(module, alpha),
        "up_offset": _exact(module, at_zero / activated),
        "limit": _exact(module, limit) if limit < huge / 2 else None,
    }
    if not (options["alpha"] > 0 and limit > 0):
        return []
    options = {name: value for name, value in options.items() if value != _DEFAULTS[name]}
    return [options, options | {"limit_after_silu": True}] if "limit" in options else [options]


def _exact(module: nn.Module, measured: float) -> float:
    """The constant that was measured: one of the module's attributes, or else a short decimal."""
    for value in vars(module).values():
        if type(value) in (int, float) and math.isclose(value, measured, rel_tol=1e-4):
            return float(value)
    return float(f"{measured:.4g}")
