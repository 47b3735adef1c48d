"""SwiGLU for the MLPs and experts of a transformers model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn
from transformers.activations import SiLUActivation

from samebits.core.arguments import check_choice
from samebits.core.patching import Patch, PatchError, Site, install, known_digest, modules_of
from samebits.swiglu import packed_swiglu, swiglu

__all__ = ["patch"]


def patch(model: nn.Module, *, rounding: Literal["once", "eager"] = "once") -> Patch:
    """Replaces the activation and product of every SiLU-gated MLP and set of experts in a model.

    Args:
        model: a model, or any part of one.
        rounding: as for `swiglu`. "eager" stays closest to the unpatched model.
    """
    check_choice("rounding", rounding, ("once", "eager"))
    sites = (site for named in modules_of(model) for site in _sites(*named, rounding))
    return install(sites, wanted=f"SiLU-gated MLP or experts in {type(model).__name__}")


def _separate(mlp: Any, x: Tensor, **options: Any) -> Tensor:
    return mlp.down_proj(swiglu(mlp.gate_proj(x), mlp.up_proj(x), **options))


def _separate_by_hidden_state(mlp: Any, hidden_state: Tensor, **options: Any) -> Tensor:
    return _separate(mlp, hidden_state, **options)


def _packed(mlp: Any, hidden_states: Tensor, **options: Any) -> Tensor:
    return mlp.down_proj(packed_swiglu(mlp.gate_up_proj(hidden_states), **options))


def _gate(experts: nn.Module, gate_up: Tensor, **options: Any) -> Tensor:
    return packed_swiglu(gate_up, **options)


class _AwaitingUp:
    """Stands for `act_fn(gate)` in code whose next step is known to be the product with up."""

    def __init__(self, gate: Tensor, options: dict[str, Any]) -> None:
        self.gate, self.options = gate, options

    def __mul__(self, up: Tensor) -> Tensor:
        return swiglu(self.gate, up, **self.options)

    __rmul__ = __mul__


def _await_up(activation: nn.Module, gate: Tensor, **options: Any) -> _AwaitingUp:
    return _AwaitingUp(gate, options)


@dataclass(frozen=True)
class _Layout:
    function: Callable[..., Any]
    attributes: dict[str, str] = field(default_factory=dict)  # where the module keeps an option
    constants: dict[str, Any] = field(default_factory=dict)


_LIMIT, _SWIGLU_LIMIT = {"limit": "limit"}, {"limit": "swiglu_limit"}
_LATE = {"limit_after_silu": True}
# By the digest of the method that is replaced. Models that share code share a digest.
_MLPS = {
    "d9e9fc411102": _Layout(_separate),  # Llama, Qwen, Mistral and most others
    "789654f1ac5d": _Layout(_separate),  # Llama 4
    "2e97b5598c8f": _Layout(_separate_by_hidden_state),  # Qwen2.5-VL's vision tower
    "cc9ee1739c1f": _Layout(_packed),  # Phi-3, GLM
    "fde90c59a312": _Layout(_separate, _LIMIT),  # DeepSeek-V4
    "abc88cab4768": _Layout(_separate, _SWIGLU_LIMIT),  # GLM-5 Next
    "77f2b7427228": _Layout(_separate_by_hidden_state, _SWIGLU_LIMIT),  # its vision tower
    "362813fef14d": _Layout(_separate, _LIMIT, _LATE),  # Step 3.7
    "7b2fb25b92e1": _Layout(_separate, _LIMIT, _LATE),  # the same before 5.25
}
_GATES = {
    "1a9679e0bf15": _Layout(_gate),  # transformers' default
    "984038ac8349": _Layout(  # gpt-oss
        _gate, _LIMIT | {"alpha": "alpha"}, {"interleaved": True, "up_offset": 1.0}
    ),
    "8b2f11e34491": _Layout(_gate, _LIMIT),  # DeepSeek-V4
    "f114e8e26a43": _Layout(_gate, _SWIGLU_LIMIT),  # GLM-5 Next
    "b92e1e58b10a": _Layout(_gate, _LIMIT, _LATE),  # Step 3.7
    "1e33f98ed255": _Layout(_gate, _LIMIT, _LATE),  # the same before 5.25
}
# The experts' own forward, which is their "eager" implementation.
_LOOPS_THROUGH_APPLY_GATE = {"4a979044d76a", "e67709d77301", "6709c61ff62b", "02d841dd9012"}
_LOOPS_THROUGH_ACT_FN = {"fe24abe53406", "bbb1e661a35d", "dda2e848f0eb"}
# The others have the activation inside their own kernels.
_IMPLEMENTATIONS = (None, "eager", "auto", "batched_mm", "grouped_mm", "deepgemm")


def _sites(prefix: str, module: nn.Module, rounding: str) -> Iterator[Site]:
    def site(method: str, layouts: dict[str, _Layout]) -> Site:
        layout = layouts[known_digest(prefix + method, type(module), method, layouts)]
        options = {option: getattr(module, name) for option, name in layout.attributes.items()}
        options |= layout.constants | {"rounding": rounding}
        return Site(prefix + method, module, method, layout.function, options)

    if not _is_silu_gated(module):
        return
    if isinstance(getattr(module, "gate_up_proj", None), nn.Module | None):
        yield site("forward", _MLPS)
        return
    loops = _LOOPS_THROUGH_APPLY_GATE | _LOOPS_THROUGH_ACT_FN
    if known_digest(f"{prefix}forward", type(module), "forward", loops) in _LOOPS_THROUGH_ACT_FN:
        options = {"rounding": rounding}
        yield Site(f"{prefix}act_fn.forward", module.act_fn, "forward", _await_up, options)
    if hasattr(module, "_apply_gate"):
        config = getattr(module, "config", None)
        implementation = getattr(config, "_experts_implementation", None)
        if implementation not in _IMPLEMENTATIONS:
            raise PatchError(
                f"{prefix}forward has nothing to replace under experts_implementation "
                f"{implementation!r}; choose one of {_IMPLEMENTATIONS[1:]}"
            )
        yield site("_apply_gate", _GATES)


def _is_silu_gated(module: nn.Module) -> bool:
    """Whether it has a gated projection, and no activation but SiLU."""
    own = dir(module)  # a wrapper would answer `hasattr` for the module inside it
    gated = "down_proj" in own and ("gate_proj" in own or "gate_up_proj" in own)
    activations = (getattr(module, name, None) for name in ("act_fn", "activation_fn"))
    return gated and all(isinstance(each, nn.SiLU | SiLUActivation | None) for each in activations)
