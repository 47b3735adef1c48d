"""Copies of modules that run their code and hold none of their weights, hooks or state."""

import copy
import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from samebits.core.patching.children import has_user_hooks
from samebits.core.patching.replacements import Replacement, runs_own_code

# Every module's own bookkeeping, and what hooks, compilers and patches add to it.
NOT_COPIED = {
    *vars(nn.Module()),
    *("forward", "named_modules", "_compiled_call_impl", "_old_forward", "_hf_hook"),
}


class Stub(nn.Module):
    """Stands for a child, such as a projection: returns `output`, and records what it is given."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output
        self.arguments: list[Any] = []
        # For code that asks a child for its dtype. Computing with it fails.
        self.weight = nn.Parameter(output.new_empty(0, device="meta"))

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        given = (*args, *(kwargs[name] for name in sorted(kwargs)))
        self.arguments += [x.clone() if isinstance(x, Tensor) else x for x in given]
        return self.output.clone()


def stand_in(module: nn.Module, members: Mapping[str, Any], *, training: bool) -> Any:
    """A copy that has `members` as its children, parameters or methods of those names.

    Its other tensors are on the meta device, so code that needs their values fails, and whether the
    real ones are sharded, offloaded or quantised doesn't matter. Its other children are stand-ins
    too, but for those that a hook or other code has changed: calling one of these raises.
    """
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    attributes = vars(twin)
    for name, value in _attributes(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            attributes[name] = MethodType(value.__func__, twin)
        elif isinstance(value, Tensor):
            attributes[name] = torch.empty(value.shape, device="meta")
        else:
            attributes[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    for name, child in module._modules.items():
        if child is None or name in members:
            twin._modules[name] = members.get(name)
        else:
            known = not _is_changed(child)
            twin._modules[name] = stand_in(child, {}, training=training) if known else nn.Module()
    attributes.update(members, training=training)
    attributes["_call_impl"] = twin.forward  # passes by global hooks
    return twin


def stand_in_key(module: nn.Module) -> tuple[object, ...]:
    """Equal for modules whose stand-ins are alike, so that a model's many layers need one probe."""

    def describe(value: object) -> Hashable:
        if isinstance(value, Tensor):
            return tuple(value.shape), value.dtype
        return repr(value) if isinstance(value, int | float | str | tuple) else id(value)

    attributes = tuple((name, describe(value)) for name, value in _attributes(module).items())
    children = tuple((name, _is_changed(x), stand_in_key(x)) for name, x in module.named_children())
    return type(module), attributes, children


@contextmanager
def isolated() -> Iterator[None]:
    """Runs stand-ins on the CPU, apart from the caller's modes and random numbers."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _attributes(module: nn.Module) -> dict[str, Any]:
    plain = {
        name: value
        for name, value in vars(module).items()
        if name not in NOT_COPIED and not isinstance(value, Replacement)
    }
    return plain | module._parameters | module._buffers


def _is_changed(module: nn.Module) -> bool:
    """Whether calling it may compute something else than its class's forward."""
    return has_user_hooks(module) or not runs_own_code(module, "forward")
