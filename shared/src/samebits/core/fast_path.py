"""Skips the Python of a CUDA call that has been seen before, since it outlasts a small kernel.

A call's signature is all that its checks, dispatch and launches can depend on: each tensor's shape,
strides, dtype, device and alignment, and the other arguments' values. The second call with a
signature is recorded. If it only allocated and launched, later ones do just that. A call that
needs a gradient has a plan for its forward step, and one for its backward step.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from functools import partial, wraps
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
_STEP_SPARE_BYTES = 2**24  # what a plan may add to the peak memory of training
_CONSTANTS = frozenset((bool, int, str, type(None), torch.dtype, torch.device))
_UNSEEN, _TO_RECORD = object(), object()
_plans: dict[tuple[Any, ...], Any] = {}  # a Plan, _TO_RECORD, or None if there can be none


def fast_path(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a public function, whose work must follow from its arguments and the backend.

    An argument that holds tensors, as a cache does, takes part through a method
    `_signature() -> (key, tensors)`. The key stands for those tensors' layouts too.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.is_grad_enabled() and args and getattr(args[0], "requires_grad", False):
            return function(*args, **kwargs)  # most calls in training; `_describe` finds the rest
        # A backward pass is where checkpointing recomputes, which some checks must see.
        if library.tracing() or _needs_full_path() or torch._C._current_graph_task_id() != -1:
            return function(*args, **kwargs)
        parts: list[Any] = [function, settings.requested_backend(None), *kwargs]
        tensors: list[Tensor] = []
        addresses: list[int] = []
        if not _describe((*args, *kwargs.values()), parts, tensors, addresses):
            return function(*args, **kwargs)
        plan = _plans.get(signature := tuple(parts), _UNSEEN)
        if type(plan) is Plan and plan.serves(tensors, addresses):
            return plan.run(tensors, addresses)
        return _learn(partial(function, *args, **kwargs), signature, plan, tensors, math.inf)

    # torch.compile counts compilations by code object, so each function needs its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return wraps(function)(call)


def run_step(fill: Callable[[Any, Any], R], call: tuple[Any, ...], choice: Any) -> R:
    """`fill(call, choice)`, which allocates a step's outputs and has the CUDA backend fill them.

    This is all that a call with a gradient skips. Its checks and autograd's work run every time.
    """
    parts: list[Any] = [fill]
    tensors: list[Tensor] = []
    addresses: list[int] = []
    if _needs_full_path() or not _describe(call, parts, tensors, addresses):
        return fill(call, choice)
    plan = _plans.get(signature := tuple(parts), _UNSEEN)
    if type(plan) is Plan and plan.serves(tensors, addresses):
        return plan.run(tensors, addresses)
    return _learn(partial(fill, call, choice), signature, plan, tensors, _STEP_SPARE_BYTES)


def _learn(
    run: Callable[[], R],
    signature: tuple[Any, ...],
    known: object,
    tensors: list[Tensor],
    spare_bytes: float,
) -> R:
    """Takes the full path, and records it if this is the signature's second call."""
    if known is _UNSEEN:  # most sizes of a prefill come once, and recording is slow
        before = recording.launch_count
        result = run()
        _remember(signature, None if recording.launch_count == before else _TO_RECORD)
        return result
    if known is not _TO_RECORD:
        return run()
    with Recorder(tensors, spare_bytes) as recorder:
        result = run()
    try:
        _remember(signature, Plan(recorder, result))
    except NotRepeatable:
        _remember(signature, None)
    return result


def forget() -> None:
    """For a test that changes how a backend launches."""
    _plans.clear()


def _remember(signature: tuple[Any, ...], plan: object) -> None:
    if len(_plans) >= _MOST_SIGNATURES:
        forget()
    _plans[signature] = plan


def _needs_full_path() -> bool:
    """Inside a recording, or in forward mode."""
    return torch._C._len_torch_dispatch_stack() > 0 or library.in_forward_mode()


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
