"""A copy of a whole model that runs its code and its patches on a CPU, and holds no weights."""

import copy
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from samebits.core.patching import patched_methods, unwrapped
from samebits.core.patching.sites import record_name
from samebits.core.patching.stand_ins import NOT_COPIED
from samebits.models.parts.part import whole_shape


def weightless_twin(model: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Any]:
    """Each module's twin. Whether the model is sharded, offloaded or on a GPU doesn't matter.

    A twin's parameter is one number of `dtype`, expanded. It has no hooks and no wrappers: a
    wrapper shares the twin of the module inside it, and comes after that module.
    """
    twins: dict[nn.Module, Any] = {}

    def twin_of(module: nn.Module) -> nn.Module:
        inner, *others = unwrapped(module)
        if inner is not module and not others:  # a copy of FSDP1's would drive the real one's state
            twins[module] = twin_of(inner)
        if module not in twins:
            twins[module] = twin = _childless_twin(module, dtype)
            for name, child in module._modules.items():
                twin._modules[name] = None if child is None else twin_of(child)
        return twins[module]

    twin_of(model)
    return twins


def _childless_twin(module: nn.Module, dtype: torch.dtype) -> Any:
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    attributes = vars(twin)
    for name, value in vars(module).items():
        if name in NOT_COPIED or name.startswith(record_name("")):
            continue
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, twin)
        elif isinstance(value, Tensor):
            value = _ones(value, dtype)
        attributes[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    for name, x in module._parameters.items():
        twin._parameters[name] = None if x is None else nn.Parameter(_ones(x, dtype), False)
    for name, buffer in module._buffers.items():
        twin._buffers[name] = None if buffer is None else _ones(buffer, dtype)
    for name, method in patched_methods(module).items():
        attributes[name] = attributes[record_name(name)] = copied = copy.copy(method)
        copied.owner, copied.inner, copied.wrapper = twin, None, None
    return twin


def _ones(like: Tensor, dtype: torch.dtype) -> Tensor:
    is_plain_float = like.is_floating_point() and like.element_size() > 1
    return torch.ones((), dtype=dtype if is_plain_float else like.dtype).expand(whole_shape(like))
