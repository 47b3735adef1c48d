"""What an operator tells `samebits check`, `samebits bench` and the shared tests about itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from samebits.core.dispatch import Operator
from samebits.core.testing.bits import named_tensors
from samebits.core.testing.inputs import normal

Inputs = dict[str, Any]  # keyword arguments


class Bound(NamedTuple):
    """The largest error allowed against float64. "relative" is to the tensor's largest value."""

    kind: Literal["absolute", "relative"]
    limit: float


class Oracle(NamedTuple):
    """The same function in plain PyTorch, which is given float64 inputs."""

    run: Callable[..., Any]
    forward: Bound
    backward: Bound | None = None


class Results(NamedTuple):
    outputs: list[Tensor]
    grads: list[Tensor]


@dataclass(frozen=True)
class Case:
    """A small call with fixed inputs. `run(**inputs())` returns tensors, or a container of them."""

    name: str
    run: Callable[..., Any]
    inputs: Callable[[], Inputs]  # on the CPU, from `testing.normal` and `testing.integers`
    differentiable: tuple[str, ...] = ()
    batched: tuple[str, ...] = ()  # inputs with the outputs' first dimension; none skips invariance
    oracle: Oracle | None = None
    same_as: Callable[..., Any] | None = None  # where `run` cuts its work up: the call in one piece

    def inputs_on(self, device: torch.device) -> Inputs:
        def moved(name: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.to(device).requires_grad_(name in self.differentiable)
            return device if isinstance(value, torch.device) else value

        return {name: moved(name, value) for name, value in self.inputs().items()}

    def evaluate(self, inputs: Inputs, run: Callable[..., Any] | None = None) -> Results:
        """The outputs, and the gradients under `upstream_gradients`."""
        outputs = tensors_of((self.run if run is None else run)(**inputs))
        return Results(outputs, self.gradients(inputs, outputs, upstream_gradients(outputs)))

    def gradients(
        self, inputs: Inputs, outputs: Sequence[Tensor], upstream: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """An input that no used output depends on gets zeros."""
        used = [at for at, grad in enumerate(upstream) if grad is not None]
        if not (self.differentiable and used):
            return []
        grads = torch.autograd.grad(
            [outputs[at] for at in used],
            [inputs[name] for name in self.differentiable],
            [grad for grad in upstream if grad is not None],
            retain_graph=True,
            materialize_grads=True,
        )
        return list(grads)


class Peer(NamedTuple):
    """Another library's version of a benchmark's function."""

    load: Callable[[], Callable[..., Any]]  # raises ImportError where it isn't installed
    has_backward: bool = True
    overwrites_inputs: bool = False


class Traffic(NamedTuple):
    """The bytes that must move. They set the limit, as bare reads and copies of that size."""

    read: int
    written: int


@dataclass(frozen=True)
class Benchmark:
    name: str
    run: Callable[..., Any]
    inputs: Callable[[torch.device], Inputs]
    eager: Callable[..., Any]  # plain PyTorch; timed as it is and compiled
    forward: Traffic
    backward: Traffic | None = None  # None times the forward alone
    differentiable: tuple[str, ...] = ()
    peers: Mapping[str, Peer] = field(default_factory=dict)
    small: bool = False  # also runs on a CPU
    compiled: bool = True  # whether torch.compile of `eager` is a contender
    times_eager: bool = True  # else it only checks the others' results
    tolerance: float = 2e-2  # between contenders, relative to a tensor's largest value
    period: int = 1  # calls after which its cost repeats; a sample is the mean over them


@dataclass(frozen=True)
class Suite:
    operator: Operator
    cases: Sequence[Case]
    benchmarks: Sequence[Benchmark]
    golden: Path | None  # the hashes: see golden.py
    tensor_cores: bool = False  # then each backend has its own bits on each architecture

    @property
    def portable(self) -> bool:
        return self.golden is not None and not self.tensor_cores

    def case(self, name: str) -> Case:
        return next(case for case in self.cases if case.name == name)


def installed_suites(names: Iterable[str] = ()) -> list[Suite]:
    """The suites of the named operators, or of all that are installed."""
    points = {point.name: point for point in metadata.entry_points(group="samebits.operators")}
    wanted = list(dict.fromkeys(names)) or sorted(points)
    if unknown := [name for name in wanted if name not in points]:
        installed = ", ".join(sorted(points)) or "none"
        raise LookupError(f"operator {unknown[0]!r} is not installed; installed: {installed}")
    return [points[name].load() for name in wanted]


def tensors_of(result: Any) -> list[Tensor]:
    return list(named_tensors(result).values())


def upstream_gradients(outputs: Sequence[Tensor]) -> list[Tensor | None]:
    """Fixed values for the outputs that have a gradient."""
    return [
        normal(output.shape, 1000 + at).to(output) if output.requires_grad else None
        for at, output in enumerate(outputs)
    ]
