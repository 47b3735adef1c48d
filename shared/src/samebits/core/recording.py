"""Watches one call, to learn whether it is nothing but allocations and CUDA launches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_ALLOCATIONS = (
    _aten.empty,
    _aten.empty_like,
    _aten.empty_strided,
    _aten.new_empty,
    _aten.new_zeros,
)

launch_count = 0  # of the whole process; a call that leaves it unchanged isn't worth recording


class Recorder(TorchDispatchMode):
    """Sees every PyTorch operation of its thread, so no copy, fill or wait can go unnoticed.

    Each tensor in play is a view of a source: one of the call's tensors, or an allocation.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.sources, self.input_count = list(inputs), len(inputs)
        self.repeatable = len(set(map(id, inputs))) == len(inputs)
        self.launches: list[tuple[list[Tensor], Callable[..., Any]]] = []  # see launcher.h
        self.steps: list[tuple[Any, Any]] = []  # each Op that ran, with its Choice
        self.zeroed: set[int] = set()  # sources
        self.written: list[Tensor] = []  # the caller's `out`
        # By id. The entry holds the tensor too, so that its id isn't used again.
        self._views = {id(x): (at, x) for at, x in enumerate(inputs)}

    def source_of(self, tensor: Tensor) -> int | None:
        """Its position in `sources`."""
        return self._views.get(id(tensor), (None,))[0]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first recording would import the compiler, which takes seconds

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket in _ALLOCATIONS:
            if function.overloadpacket is _aten.new_zeros:
                self.zeroed.add(len(self.sources))
            self._views[id(result)] = len(self.sources), result
            self.sources.append(result)
        elif function.is_view and (source := self.source_of(args[0])) is not None:
            for view in result if isinstance(result, list | tuple) else [result]:
                if view.untyped_storage() is args[0].untyped_storage():
                    self._views[id(view)] = source, view
                else:  # `reshape`, `contiguous` and `to` may copy
                    self.repeatable = False
        else:
            self.repeatable = False
        return result


def current() -> Recorder | None:
    """A recorder is only ever the first mode of its thread."""
    if torch._C._len_torch_dispatch_stack() != 1:
        return None
    mode = torch._C._get_dispatch_stack_at(0)
    return mode if isinstance(mode, Recorder) else None
