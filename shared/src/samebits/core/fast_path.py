"""Skips the Python of a CUDA call that has been seen before, since it outlasts a small kernel.

A call's signature is all that its checks, dispatch and launches can depend on: each tensor's shape,
strides, dtype, device and alignment, and the other arguments' values. The second call with a
signature is recorded. If it only allocated and launched, later ones do just that.
"""

from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from samebits.core import library, recording, settings
from samebits.core.layout import VECTOR_BYTES
from samebits.core.plan import NotRepeatable, Plan
from samebits.core.recording import Recorder

P = ParamSpec("P")
R = TypeVar("R")

_MOST_SIGNATURES = 4096
_CONSTANTS = frozenset((bool, int, str, type(None), torch.dtype, torch.device))
_UNSEEN, _TO_RECORD = object(), object()
_plans: dict[tuple[Any, ...], Any] = {}  # a Plan, _TO_RECORD, or None if there can be none


def fast_path(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a public function, whose work must follow from its arguments and the backend.

    An argument that holds tensors, as a cache does, takes part through a method
    `_signature() -> (key, tensors)`. The key stands for those tensors' layouts too.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if library.tracing() or _needs_full_path():
            return function(*args, **kwargs)
        parts: list[Any] = [function, settings.requested_backend(None), *kwargs]
        tensors: list[Tensor] = []
        addresses: list[int] = []
        if not _describe((*args, *kwargs.values()), parts, tensors, addresses):
            return function(*args, **kwargs)
        plan = _plans.get(signature := tuple(parts), _UNSEEN)
        if type(plan) is Plan and plan.serves(tensors, addresses):
            return plan.run(tensors, addresses)
        if plan is _UNSEEN:  # most sizes of a prefill come once, and recording is slow
            before = recording.launch_count
            result = function(*args, **kwargs)
            _remember(signature, None if recording.launch_count == before else _TO_RECORD)
            return result
        if plan is not _TO_RECORD:
            return function(*args, **kwargs)
        with Recorder(tensors) as recorder:
            result = function(*args, **kwargs)
        try:
            _remember(signature, Plan(recorder, result))
        except NotRepeatable:
            _remember(signature, None)
        return result

    # torch.compile counts compilations by code object, so each function needs its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return wraps(function)(call)


def forget() -> None:
    """For a test that changes how a backend launches."""
    _plans.clear()


def _remember(signature: tuple[Any, ...], plan: object) -> None:
    if len(_plans) >= _MOST_SIGNATURES:
        forget()
    _plans[signature] = plan


def _needs_full_path() -> bool:
    """Inside a recording, in forward mode, or in a backward pass, where checkpointing runs."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or library.in_forward_mode()
        or torch._C._current_graph_task_id() != -1
    )


def _describe(
    values: Iterable[Any], parts: list[Any], tensors: list[Tensor], addresses: list[int]
) -> bool:
    """Adds the values to a signature. False if one of them needs the full path."""
    parts.append(grad_enabled := torch.is_grad_enabled())
    for value in values:
        kind = type(value)
        if kind in library.PLAIN_TENSORS:
            if ((requires_grad := value.requires_grad) and grad_enabled) or value.is_neg():
                return False
            try:
                address, shape, strides = value.data_ptr(), value.shape, value.stride()
            except RuntimeError:  # sparse or nested, which the checks will say
                return False
            alignment = address % VECTOR_BYTES
            parts += shape, strides, value.dtype, value.device, alignment, requires_grad
            tensors.append(value)
            addresses.append(address)
        elif kind in _CONSTANTS:
            parts += kind, value  # True equals 1
        elif isinstance(value, float):
            parts += kind, value or str(value)  # -0.0 equals 0.0
        elif hasattr(kind, "_signature"):
            key, held = value._signature()
            parts += kind, key
            tensors += held
            addresses += map(Tensor.data_ptr, held)
        elif isinstance(value, tuple) or is_dataclass(kind):
            fields = value if isinstance(value, tuple) else vars(value).values()
            parts += kind, len(fields)
            if not _describe(fields, parts, tensors, addresses):
                return False
        else:
            return False
    return True
