"""Finds who can run a benchmark, and checks their results before any is timed."""

from collections.abc import Callable, Sequence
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
    run: Callable[..., Any] | None = None  # set once its results have passed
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


def checked_contenders(
    suite: Suite, workload: Workload, backends: Sequence[str], with_peers: bool
) -> list[Contender]:
    """Ours must be close to eager PyTorch and, if portable, to each other in every bit."""
    benchmark = workload.benchmark
    contenders = [
        Contender(name, True, Peer(partial(partial, benchmark.run, backend=name)))
        for name in backends
    ]
    if with_peers:
        peers = {"eager": Peer(lambda: benchmark.eager)} if benchmark.times_eager else {}
        if workload.device.type == "cuda":
            if benchmark.compiled:
                peers["compiled"] = Peer(partial(_compiled, benchmark.eager))
            peers |= benchmark.peers
        contenders += [Contender(name, False, peer) for name, peer in peers.items()]

    expected = _results(workload, benchmark.eager, has_backward=True)
    first_of_ours = None
    for contender in contenders:
        try:
            run = contender.peer.load()
            results = _results(workload, run, contender.peer.has_backward)
            _assert_close(results, expected, benchmark.tolerance)
            if contender.ours and suite.golden is not None:
                first_of_ours = first_of_ours or results
                assert_same_bits(results, first_of_ours, label="against the first backend")
            contender.run = run
        except ImportError as error:
            contender.problem = f"not installed ({error})"
        except Exception as error:  # a peer may fail in any way; the others still get their turn
            contender.problem = f"{type(error).__name__}: {error}"
        if contender.peer.overwrites_inputs:
            workload.refresh()
    return contenders


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # else earlier shapes count against the limit on recompiles
    return torch.compile(function, dynamic=False)


def _results(workload: Workload, run: Callable[..., Any], has_backward: bool) -> Results:
    if has_backward and workload.benchmark.backward:
        outputs, grads = workload.both(run)
        return Results([output.detach() for output in outputs], grads)
    return Results(tensors_of(workload.forward(run)), [])


def _assert_close(results: Results, expected: Results, tolerance: float) -> None:
    pairs = list(zip(results.outputs, expected.outputs, strict=True))
    pairs += zip(results.grads, expected.grads, strict=False)
    error = max(error_against(actual, wanted, "relative") for actual, wanted in pairs)
    if not error <= tolerance:
        raise AssertionError(f"differs from eager PyTorch by {error:.2g}")
