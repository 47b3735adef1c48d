"""Finds who can run a benchmark, and checks their results before any is timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.core.check import error_against
from samebits.core.suite import Benchmark, Peer, Results, Suite, tensors_of
from samebits.core.testing import assert_same_bits


@dataclass
class Contender:
    name: str
    ours: bool
    peer: Peer
    run: Callable[..., Any] | None = None  # set once its outputs have passed
    with_backward: bool = False  # and its gradients
    problem: str = ""


class Workload:
    """A benchmark's inputs and upstream gradients, shared by all contenders."""

    def __init__(self, benchmark: Benchmark, device: torch.device) -> None:
        self.benchmark, self.device = benchmark, device
        self.upstream: list[Tensor] = []
        self.refresh()

    def refresh(self) -> None:
        """Makes the inputs again, as some peers overwrite theirs."""
        torch.manual_seed(0)
        self.plain = self.benchmark.inputs(self.device)
        names = self.benchmark.differentiable
        self.leaves = {name: self.plain[name].detach().requires_grad_() for name in names}
        self.tracked = self.plain | self.leaves

    def forward(self, run: Callable[..., Any]) -> Any:
        return run(**self.plain)

    def both(self, run: Callable[..., Any]) -> Results:
        result = run(**self.tracked)
        outputs = [result] if isinstance(result, Tensor) else tensors_of(result)
        used = [output for output in outputs if output.requires_grad]
        if not self.upstream:
            self.upstream = [torch.randn(out.shape, device=out.device).to(out) for out in used]
        upstream = [grad.to(out.dtype) for grad, out in zip(self.upstream, used, strict=True)]
        return Results(outputs, list(torch.autograd.grad(used, [*self.leaves.values()], upstream)))


def peers_of(benchmark: Benchmark, device: torch.device) -> dict[str, Peer]:
    peers = {"eager": Peer(lambda: benchmark.eager)} if benchmark.times_eager else {}
    if device.type == "cuda":
        if benchmark.compiled:
            peers["compiled"] = Peer(partial(_compiled, benchmark.eager))
        peers |= benchmark.peers
    return peers


def checked_contenders(
    suite: Suite, workload: Workload, backends: Sequence[str], peers: Mapping[str, Peer]
) -> list[Contender]:
    """All must be close to eager PyTorch, and a portable operator's backends equal in every bit."""
    benchmark = workload.benchmark
    contenders = [
        Contender(name, True, Peer(partial(partial, benchmark.run, backend=name)))
        for name in backends
    ]
    contenders += [Contender(name, False, peer) for name, peer in peers.items()]
    expected = _results(workload, benchmark.eager, benchmark.backward is not None)
    first_of_ours: Results | None = None

    def check(contender: Contender, run: Callable[..., Any], with_backward: bool) -> None:
        nonlocal first_of_ours
        try:
            results = _results(workload, run, with_backward)
            _assert_close(results, expected, benchmark.tolerance)
        finally:
            if contender.peer.overwrites_inputs:
                workload.refresh()
        if contender.ours and suite.portable:
            first_of_ours = first_of_ours or results
            assert_same_bits(results, first_of_ours, label="against the first backend")
        contender.run, contender.with_backward = run, with_backward

    for contender in contenders:
        with_backward = benchmark.backward is not None and contender.peer.has_backward
        try:
            run = contender.peer.load()
            if with_backward and not contender.ours:  # its forward is timed if only this passes
                check(contender, run, with_backward=False)
            check(contender, run, with_backward)
        except Exception as error:  # a peer may fail in any way; the others still get their turn
            contender.problem = ("backward: " if contender.run else "") + problem_of(error)
    return contenders


def problem_of(error: Exception) -> str:
    if isinstance(error, ImportError):
        return f"not installed ({error})"
    return f"{type(error).__name__}: {error}"


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # else earlier shapes count against the limit on recompiles
    return torch.compile(function, dynamic=False)


def _results(workload: Workload, run: Callable[..., Any], with_backward: bool) -> Results:
    if with_backward:
        outputs, grads = workload.both(run)
        return Results([output.detach() for output in outputs], grads)
    return Results(tensors_of(workload.forward(run)), [])


def _assert_close(results: Results, expected: Results, tolerance: float) -> None:
    pairs = list(zip(results.outputs, expected.outputs, strict=True))
    pairs += zip(results.grads, expected.grads, strict=False)
    error = max(error_against(actual, wanted, "relative") for actual, wanted in pairs)
    if not error <= tolerance:
        raise AssertionError(f"differs from eager PyTorch by {error:.2g}")
