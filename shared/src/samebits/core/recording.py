"""Watches one call, to learn whether it is nothing but allocations and CUDA launches."""

import math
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
    _aten.new_empty_strided,
    _aten.new_zeros,
)

launch_count = 0  # of the whole process; a call that leaves it unchanged isn't worth recording


class Recorder(TorchDispatchMode):
    """Sees every PyTorch operation of its thread, so no copy, fill or wait can go unnoticed.

    Each tensor in play is a view of a source: one of the call's tensors, or an allocation.

    A recording holds every allocation to its end, and so does a plan, where the call itself may
    free one before it makes the next. `spare_bytes` bounds what that may add to the peak.
    """

    def __init__(self, inputs: Sequence[Tensor], spare_bytes: float = math.inf) -> None:
        super().__init__()
        self.spare_bytes = spare_bytes
        self.sources, self.input_count = list(inputs), len(inputs)
        self.repeatable = len(set(map(id, inputs))) == len(inputs)
        self.launches: list[tuple[list[Tensor], Callable[..., Any]]] = []  # see launcher.h
        self.devices: set[int] = set()  # of the launches
        self.steps: list[tuple[Any, Any]] = []  # each Op that ran, with its Choice
        self.zeroed: set[int] = set()  # sources
        self.written: list[Tensor] = []  # the caller's `out`
        # By id. The entry holds the tensor too, so that its id isn't used again.
        self._views = {id(x): (at, x) for at, x in enumerate(inputs)}

    # The base class also saves and restores process-wide flags, which two threads would leave set.
    def __enter__(self) -> "Recorder":
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def launches_on(self, device: int) -> list[Any] | None:
        """The list that a launcher appends to, if there is still a reason to."""
        self.devices.add(device)
        return self.launches if self.repeatable else None

    def source_of(self, tensor: Tensor) -> int | None:
        """Its position in `sources`."""
        return self._views.get(id(tensor), (None,))[0]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first recording would import the compiler, which takes seconds

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        allocates = function.overloadpacket in _ALLOCATIONS
        if allocates and self.launches and self.spare_bytes < 0:
            self._give_up()
        result = function(*args, **(kwargs or {}))
        if not self.repeatable:
            return result
        if allocates:
            if function.overloadpacket is _aten.new_zeros:
                self.zeroed.add(len(self.sources))
            self._views[id(result)] = len(self.sources), result
            self.sources.append(result)
            self.spare_bytes -= result.nbytes
        elif function.is_view and (source := self.source_of(args[0])) is not None:
            views = result if isinstance(result, list | tuple) else [result]
            self._views |= {id(view): (source, view) for view in views}
            if any(view.untyped_storage() is not args[0].untyped_storage() for view in views):
                self._give_up()  # `reshape`, `contiguous` and `to` may copy
        else:
            self._give_up()
        return result

    def _give_up(self) -> None:
        """From here on, the call frees its memory as it would unwatched."""
        self.repeatable = False
        for held in (self.sources, self.launches, self._views):
            held.clear()


def current() -> Recorder | None:
    """A recorder is only ever the first mode of its thread."""
    if torch._C._len_torch_dispatch_stack() != 1:
        return None
    mode = torch._C._get_dispatch_stack_at(0)
    return mode if isinstance(mode, Recorder) else None
