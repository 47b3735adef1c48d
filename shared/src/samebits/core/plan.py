"""A recorded call, in the form in which the fast path repeats it."""

import dataclasses
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from samebits.core import settings
from samebits.core.layout import span_bytes
from samebits.core.recording import Recorder

# As Inductor's code allocates: on the current GPU, in half the time of `torch.empty`.
_allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class NotRepeatable(Exception):
    """The recorded call did something that a plan can't."""


class Plan:
    """Allocations, launches and the result's structure. It holds no tensor.

    A run numbers its tensors: first the call's own, then those that it allocates.
    """

    def __init__(self, recorder: Recorder, result: Any) -> None:
        self.steps, inputs = recorder.steps, recorder.sources[: recorder.input_count]
        on_cuda = all(choice.backend == "cuda" for _, choice in self.steps)
        if not (on_cuda and recorder.repeatable and len(recorder.devices) == 1):
            raise NotRepeatable
        (self.device,) = recorder.devices
        tensors = _Numbering(recorder)
        self.launches = [
            relauncher([tensors.locate(pointer) for pointer in pointers])
            for pointers, relauncher in recorder.launches
        ]
        self.build_result = tensors.builder_of(result)
        self.written = [tensors.locate(out)[0] for out in recorder.written]
        self.allocations = [
            (tuple(x.shape), x.stride(), x.dtype) for x in tensors.used[len(inputs) :]
        ]
        self.zeroed = [at for source, at in tensors.numbers.items() if source in recorder.zeroed]
        # An output overlaps an input if the difference of their addresses is between the bounds.
        self.overlaps = [
            (output, other, -span_bytes(inputs[output]), span_bytes(tensor))
            for output in self.written
            for other, tensor in enumerate(inputs)
            if other != output
        ]

    def serves(self, tensors: list[Tensor], addresses: list[int]) -> bool:
        """Checks what a signature doesn't hold. If not, the full path runs or raises."""
        for output, other, low, high in self.overlaps:
            if low < addresses[output] - addresses[other] < high:
                return False
        for output in self.written:
            if tensors[output].is_inference() and not torch.is_inference_mode_enabled():
                return False
        return torch._C._cuda_getDevice() == self.device

    def run(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        if settings.strict_blocks.values:
            for op, choice in self.steps:
                op.operator.admit(choice)
        for allocation in self.allocations:
            tensors.append(tensor := _allocate(*allocation))
            addresses.append(tensor.data_ptr())
        for at in self.zeroed:
            tensors[at].zero_()
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        for relaunch in self.launches:
            relaunch(addresses, stream)
        for output in self.written:
            torch._C._increment_version((tensors[output],))
        if traces := settings.traces.values:
            for op, choice in self.steps:
                op.record(choice, traces)
        return self.build_result(tensors)


class _Numbering:
    """Numbers the recorded sources that a launch or the result uses."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.used = recorder.sources[: recorder.input_count]
        self.numbers = {source: source for source in range(recorder.input_count)}
        self.returned: set[int] = set()

    def locate(self, tensor: Tensor) -> tuple[int, int]:
        """The number of the source that a tensor views, and its byte offset there."""
        source = self.recorder.source_of(tensor)
        if source is None or tensor.numel() == 0:  # an empty tensor has no address
            raise NotRepeatable
        if source not in self.numbers:
            self.numbers[source] = len(self.used)
            self.used.append(self.recorder.sources[source])
        return self.numbers[source], tensor.data_ptr() - self.recorder.sources[source].data_ptr()

    def builder_of(self, result: Any) -> Callable[[list[Tensor]], Any]:
        """A function that makes such a result from a run's tensors."""
        if result is None:
            return lambda _: None
        if isinstance(result, Tensor):
            return itemgetter(self._returned(result))
        kind: Any = type(result)
        if dataclasses.is_dataclass(result):
            result = tuple(getattr(result, field.name) for field in dataclasses.fields(result))
        if not isinstance(result, tuple):
            raise NotRepeatable
        parts = [self.builder_of(part) for part in result]
        if kind is tuple:
            return lambda tensors: tuple([part(tensors) for part in parts])
        return lambda tensors: kind(*[part(tensors) for part in parts])

    def _returned(self, result: Tensor) -> int:
        """A reshaped allocation is allocated in its final shape. Other views aren't repeated."""
        at, _ = self.locate(result)
        if result is not self.used[at]:
            whole = result.is_contiguous() and result.nbytes == self.used[at].nbytes
            if not whole or at < self.recorder.input_count or at in self.returned:
                raise NotRepeatable
            self.used[at] = result
        self.returned.add(at)
        return at
