"""Keeps `inplace_backward` from overwriting logits that something else will read.

Autograd's version check isn't enough. It is skipped for a tensor that is saved through hooks, as
checkpointing and offloading do, and never sees one that a closure holds.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, increment_version

from samebits.core.layout import writable_in_place
from samebits.core.library import PLAIN_TENSORS, tracing

_OVERWRITTEN = "_samebits_overwritten"  # on a storage: the version at which it holds a gradient
_REFUSAL = (
    "logits were modified by an inplace operation: inplace_backward wrote their gradient over them "
    "in an earlier backward pass. Add the losses up and call backward once, or pass "
    "inplace_backward=False"
)


def run_last(result: Tensor, logits: Tensor) -> None:
    """Makes `result`'s backward follow that of every other use of the logits in the same pass.

    Autograd runs the newest ready node first, so this one takes the age of the logits themselves.
    """
    if tracing() or result.grad_fn is None:
        return
    producer: Any = _with_base(logits)[-1].grad_fn
    node: Any = result.grad_fn
    node._set_sequence_nr(0 if producer is None else producer._sequence_nr())


def is_safe(logits: Tensor) -> bool:
    """Whether the logits can hold their gradient, and no tensor but their base shares the memory.

    Any other alias may be what a hook has saved, for the logits' producer or for a later pass.
    """
    storage = logits.untyped_storage()
    tensors = torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` itself is one user
    return tensors == len(_with_base(logits)) and writable_in_place(logits)


def refuse_later_uses(logits: Tensor) -> None:
    """Makes another backward pass through the overwritten logits raise, until they are refilled."""
    if logits._use_count() == 1:  # type: ignore[attr-defined]
        return  # a hook rebuilt them for this backward alone
    this_pass, version = torch._C._current_graph_task_id(), logits._version + 1
    counter = logits.detach()
    counter.data = logits.new_empty(0)  # it shares their version, and holds none of their memory

    def refuse(_: object) -> None:
        if counter._version == version and torch._C._current_graph_task_id() != this_pass:
            raise RuntimeError(_REFUSAL)

    for tensor in _with_base(logits):
        if tensor.grad_fn is not None:
            tensor.register_hook(refuse)
        elif tensor.requires_grad:  # a leaf's own hooks would outlive the graphs that read it
            get_gradient_edge(tensor).node.register_prehook(refuse)
    increment_version(logits)
    setattr(logits.untyped_storage(), _OVERWRITTEN, version)


def check_intact(logits: Tensor) -> None:
    """For our own backward, since `autograd.grad` runs no hook of a leaf."""
    if (
        _has_storage(logits)
        and getattr(logits.untyped_storage(), _OVERWRITTEN, None) == logits._version
    ):
        raise RuntimeError(_REFUSAL)


def accept_as_they_are(logits: Tensor) -> None:
    """A new forward call takes whatever the logits hold. A recomputation isn't a new call."""
    if logits.requires_grad and _has_storage(logits) and torch._C._current_graph_task_id() == -1:
        vars(logits.untyped_storage()).pop(_OVERWRITTEN, None)


def _has_storage(logits: Tensor) -> bool:
    return not tracing() and type(logits) in PLAIN_TENSORS and not logits.is_inference()


def _with_base(logits: Tensor) -> list[Tensor]:
    return [logits] if logits._base is None else [logits, logits._base]
