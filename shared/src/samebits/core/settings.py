"""`use_backend`, `strict` and `trace`: process-wide, since autograd runs on its own threads."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

BACKENDS = ("cuda", "triton", "reference")  # fastest first

_VARIABLE = "SAMEBITS_BACKEND"
# A miss in os.environ costs a microsecond, and torch.compile sets no guard on it. Its own dict has
# neither fault.
_ENCODED_VARIABLE = os.environ.encodekey(_VARIABLE)
_ENCODED_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]

T = TypeVar("T")


@dataclass(frozen=True)
class TraceRecord:
    """Which backend ran one forward or backward call, as `trace` collects it.

    Attributes:
        operator: the operator's name, such as "logprob".
        op: the function's name, such as "selected_logprob".
        direction: "forward" or "backward".
        backend: "cuda", "triton" or "reference".
        device: such as "cuda:0".
        reason: why no faster backend ran. It is empty for the fastest.
    """

    operator: str
    op: str
    direction: Literal["forward", "backward"]
    backend: str
    device: str
    reason: str


class Scopes(Generic[T]):
    """The values of the open `with` blocks, oldest first. Threads may close them in any order."""

    def __init__(self) -> None:
        self.values: tuple[T, ...] = ()
        self._open: dict[object, T] = {}
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, value: T) -> Iterator[None]:
        key = object()
        with self._lock:
            self._open[key] = value
            self.values = tuple(self._open.values())
        try:
            yield
        finally:
            with self._lock:
                del self._open[key]
                self.values = tuple(self._open.values())


named_backends: Scopes[str | None] = Scopes()
traces: Scopes[list[TraceRecord]] = Scopes()
# Each strict block remembers what it has admitted, so that it reads the record once for each.
strict_blocks: Scopes[set[Any]] = Scopes()


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Inside this `with` block, runs every call on one backend, in all threads.

    A call that can't run there raises `BackendError`. A call's own `backend=` comes first.

    Args:
        name: "cuda", "triton" or "reference". None restores the automatic choice.
    """
    with named_backends.holding(_known(name, "name")):
        yield


@contextmanager
def trace() -> Iterator[list[TraceRecord]]:
    """Records which backend runs each call inside this `with` block.

    Yields:
        A list that gains a `TraceRecord` for each call, and for its backward pass even if that
            runs after the block.
    """
    records: list[TraceRecord] = []
    with traces.holding(records):
        yield records


@contextmanager
def strict() -> Iterator[None]:
    """Inside this `with` block, a call raises unless it runs on a fast and checked backend.

    A call runs on the named backend, or else on the fastest that the device and the build have.
    It raises `BackendError` if its arguments would need a slower one, and `QualificationError`
    unless `samebits check --qualify` has passed for that backend on this machine.
    """
    with strict_blocks.holding(set()):
        yield


def requested_backend(backend: str | None) -> str | None:
    """The argument, else `use_backend`, else the environment; None leaves it to dispatch."""
    if backend is not None:
        return _known(backend, "backend")
    if named_backends.values:
        return named_backends.values[-1]
    if _ENCODED_VARIABLE in _ENCODED_ENVIRONMENT:
        return _known(os.environ[_VARIABLE] or None, _VARIABLE)
    return None


def _known(name: str | None, source: str) -> str | None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"{source} must be 'cuda', 'triton' or 'reference', got {name!r}")
    return name
