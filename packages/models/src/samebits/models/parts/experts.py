"""A mixture of experts' router, and its experts."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from samebits.core.patching import isolated, stand_in
from samebits.matmul import grouped_linear, linear
from samebits.models.parts.part import Part, count_inputs, in_order, shapes_of_parameters
from samebits.models.precision import compute_dtype, rounded
from samebits.moe import combine, dispatch, oracle, route

_TOKENS = 64  # of the probe
_SELECTION_BIAS = "e_score_correction_bias"


def router_part(module: nn.Module) -> Part | None:
    """For a module that returns the logits, and each token's weights and experts."""
    shapes = shapes_of_parameters(module)
    if module._modules or count_inputs(module) != 1 or not hasattr(module, "top_k"):
        return None
    if len(shapes.get("weight", ())) != 2 or shapes.keys() - {"weight", "bias", _SELECTION_BIAS}:
        return None
    with suppress(Exception), isolated():  # whatever it is, it isn't such a router
        return _recognised_router(module, shapes)
    return None


def _recognised_router(module: Any, shapes: dict[str, tuple[int, ...]]) -> Part | None:
    torch.default_generator.manual_seed(0)
    experts, width = shapes["weight"]
    x = torch.randn(_TOKENS, width) * torch.linspace(0.5, 3, _TOKENS)[:, None] / width**0.5
    members = {name: torch.randn(shape) for name, shape in shapes.items()}
    if hasattr(module, _SELECTION_BIAS):
        members[_SELECTION_BIAS] = torch.rand(experts) / 8
    logits = functional.linear(x, members["weight"], members.get("bias"))
    results = [stand_in(module, members, training=mode)(x) for mode in (True, False)]
    narrow = {name: value.bfloat16() for name, value in members.items()}
    is_wide = [
        y.dtype is torch.float32 for y in stand_in(module, narrow, training=True)(x.bfloat16())
    ]

    def dense(weights: Tensor, chosen: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter(1, chosen, weights.float())

    for options in _candidates(module):
        ours = dense(*oracle.route(logits, bias=members.get(_SELECTION_BIAS), **options))
        if all(
            torch.allclose(theirs[0], logits, 1e-4, 1e-5)
            and torch.allclose(dense(*theirs[1:]), ours, 1e-4, 1e-6)
            for theirs in results
        ):
            return Part(
                _router,
                {
                    "options": options,
                    "has_bias": "bias" in members,
                    "has_selection_bias": _SELECTION_BIAS in members,
                    "wide_logits": is_wide[0],
                    "wide_weights": is_wide[1],
                },
            )
    return None


def _candidates(router: Any) -> Iterator[dict[str, Any]]:
    scale = float(getattr(router, "routed_scaling_factor", 1.0))
    groups = getattr(router, "num_group", None) or getattr(router, "n_group", None) or 1
    selections: list[dict[str, Any]] = [{}]
    if groups > 1:
        grouped = {"groups": groups, "top_groups": router.topk_group}
        selections += [grouped | {"group_score": score} for score in ("top2", "max")]
    for selection, scoring, normalize in product(
        selections[::-1], ("softmax", "sigmoid"), (True, False)
    ):
        yield {
            "k": router.top_k,
            "scoring": scoring,
            "normalize": normalize,
            "scale": scale,
        } | selection


def _router(
    module: Any,
    *args: Any,
    dtype: torch.dtype | None,
    options: dict[str, Any],
    has_bias: bool,
    has_selection_bias: bool,
    wide_logits: bool,
    wide_weights: bool,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The wide results are float32, as the module's own are."""
    (x,) = in_order(module, args, kwargs)
    dtype = compute_dtype(module.weight if x.dtype is torch.float32 else x, dtype)
    logits = linear(
        rounded(x.flatten(0, -2), dtype),
        rounded(module.weight, dtype),
        rounded(module.bias, dtype) if has_bias else None,
        out_dtype=torch.float32 if wide_logits else None,
    )
    weights, experts = route(
        logits,
        bias=getattr(module, _SELECTION_BIAS) if has_selection_bias else None,
        out_dtype=torch.float32 if wide_weights else logits.dtype,
        **options,
    )
    return logits, weights, experts


def experts_part(module: Any) -> Part | None:
    """For experts that say how their weights lie, as transformers' registry has them do."""
    if not all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed")):
        return None
    if getattr(module, "_is_expert_parallel", False) or getattr(
        module, "has_post_expert_norm", False
    ):
        return None
    return Part(_experts, {})


def _experts(module: Any, *args: Any, dtype: torch.dtype | None, **kwargs: Any) -> Tensor:
    x, experts, weights = in_order(module, args, kwargs)
    dtype = compute_dtype(module.down_proj, dtype)
    rows, offsets, order = dispatch(rounded(x, dtype), experts, module.down_proj.shape[0])
    if module.has_gate:
        hidden = module._apply_gate(_project(module, "gate_up_proj", rows, offsets))
    else:
        hidden = module.act_fn(_project(module, "up_proj", rows, offsets))
    rows = _project(module, "down_proj", rounded(hidden, dtype), offsets)
    return rounded(combine(rows, weights, order), x.dtype)


def _project(module: Any, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
    weight = rounded(getattr(module, name), rows.dtype)
    bias = rounded(getattr(module, f"{name}_bias"), rows.dtype) if module.has_bias else None
    return grouped_linear(rows, weight.mT if module.is_transposed else weight, offsets, bias)
