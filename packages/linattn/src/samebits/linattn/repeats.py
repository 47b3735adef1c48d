"""Repeats a cached CUDA call that has passed its checks, since they outlast a decode step.

A call's form is all that the checks, dispatch and the launch read of it, apart from addresses.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from samebits.core.layout import VECTOR_BYTES
from samebits.core.library import PLAIN_TENSORS
from samebits.core.op import is_watched
from samebits.core.settings import requested_backend
from samebits.linattn.cache import StateCache
from samebits.linattn.calls import Append, Appended

# The caller's tensors, in the order in which the extension takes their addresses.
FIELDS = ("q", "k", "v", "g", "b", "w", "cu_seqlens", "A_log", "dt_bias", "slots")
_MOST_FORMS = 1024

Form = tuple[Any, ...]
Launcher = Callable[[Tensor, list[int]], Tensor]  # from v and the addresses to the output

_launchers: dict[Form, Launcher | None] = {}  # None for a form that can't be repeated


def repeat(
    rule: str, cache: Any, backend: str | None, tensors: Sequence[Any], options: dict[str, Any]
) -> Tensor | Form | None:
    """The output if the form is known, else the form, or None for a call that can't be repeated."""
    if is_watched() or type(cache) is not StateCache or cache.backend != "cuda":
        return None
    if not (_is_key(options["scale"]) and _is_key(options["lower_bound"])):
        return None
    device = torch._C._cuda_getDevice()
    parts = [rule, cache._form, cache.slots, requested_backend(backend), device, *options.values()]
    parts += map(Tensor.stride, cache._pools)
    addresses = []
    try:
        for x in tensors:
            if x is None:
                parts.append(None)
                addresses.append(0)
                continue
            plain = type(x) in PLAIN_TENSORS and not x.is_neg()
            if not plain or (x.requires_grad and torch.is_grad_enabled()):
                return None
            addresses.append(address := x.data_ptr())
            parts += x.shape, x.stride(), x.dtype, x.device, address % VECTOR_BYTES
        launcher = _launchers.get(form := tuple(parts))
    except (RuntimeError, TypeError):  # a sparse tensor, or a list: the checks will name it
        return None
    if launcher is None:
        return form if device == cache.device.index and form not in _launchers else None
    addresses += map(Tensor.data_ptr, cache._pools)
    return launcher(tensors[2], addresses)


def remember(form: Form, tensors: Sequence[Any], call: Append, out: Appended) -> None:
    """For a call that has run. One that needed a copy or has a second result stays as it is."""
    checked = (getattr(call, name) for name in FIELDS)
    moved = (
        x is not None and x.data_ptr() != y.data_ptr()
        for x, y in zip(tensors, checked, strict=True)
    )
    repeatable = not (call.validate or call.with_final_state or any(moved))
    if len(_launchers) >= _MOST_FORMS:
        _launchers.clear()
    cuda = import_module("samebits.linattn.cuda")
    _launchers[form] = cuda.append_launcher(call, out) if repeatable else None


def _is_key(number: Any) -> bool:
    """Forms compare by value, but True is no scale, and -0.0 has other bits than 0.0."""
    return number is None or ((isinstance(number, float) or type(number) is int) and number != 0)
