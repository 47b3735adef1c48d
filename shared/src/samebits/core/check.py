"""Runs an operator's cases on one backend: accuracy, invariance and golden bits."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from samebits.core.golden import Hashes, expected_hashes
from samebits.core.settings import trace, use_backend
from samebits.core.suite import Bound, Case, Inputs, Results, Suite, tensors_of, upstream_gradients
from samebits.core.testing import assert_batch_invariant, assert_same_bits, fingerprint

DIRECTIONS = ("forward", "backward")


@dataclass(frozen=True)
class Finding:
    case: str
    test: str  # "run", "accuracy", "invariance", "split" or "golden"
    direction: str  # "forward", "backward" or "both"
    passed: bool
    detail: str = ""
    error: float | None = None
    bound: Bound | None = None


@dataclass
class Report:
    operator: str
    backend: str
    device: str
    ran: list[str] = field(default_factory=list)  # the backends that the trace shows
    findings: list[Finding] = field(default_factory=list)
    hashes: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        verdicts = [finding.passed for finding in self.findings]
        return self.ran == [self.backend] and bool(verdicts) and all(verdicts)

    @property
    def fingerprint(self) -> str:
        """Equal on two machines when their bits were."""
        text = json.dumps(self.hashes, sort_keys=True).encode()
        return fingerprint(torch.tensor(list(text), dtype=torch.uint8))[:16]


def check_suite(
    suite: Suite, backend: str, device: torch.device, cases: Sequence[Case] | None = None
) -> Report:
    report = Report(suite.operator.name, backend, str(device))
    with use_backend(backend), trace() as records:
        for case in suite.cases if cases is None else cases:
            with _recording_failure(report, case, "run"):
                _check_case(report, suite, case, device)
    report.ran = sorted({record.backend for record in records})
    return report


def hashes_of(results: Results) -> dict[str, str]:
    parts = zip(DIRECTIONS, results, strict=True)
    return {direction: fingerprint(tensors) for direction, tensors in parts if tensors}


def error_against(actual: Tensor, exact: Tensor, kind: str) -> float:
    """Where the exact value isn't finite in the actual type, only the same value is right."""
    exact = exact.detach().to(actual.device)
    if actual.shape != exact.shape:
        return math.inf
    rounded, actual = exact.to(actual.dtype), actual.detach()
    finite = rounded.isfinite()
    if not (finite | (actual == rounded) | (actual.isnan() & rounded.isnan())).all():
        return math.inf
    if not finite.any():
        return 0.0
    wide = torch.promote_types(exact.dtype, torch.float32)
    exact = exact.to(wide).where(finite, 0)
    error = (actual.to(wide).where(finite, 0) - exact).abs().nan_to_num(math.inf, math.inf).max()
    if kind == "relative" and error > 0:
        error = error / exact.abs().max()
    return float(error)


def _check_case(report: Report, suite: Suite, case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    results = case.evaluate(inputs)
    report.hashes[case.name] = hashes_of(results)
    report.findings += _accuracy(case, results)
    report.findings += _golden(
        expected_hashes(suite, report.backend, device), case, report.hashes[case.name]
    )
    if case.batched:
        with _recording_failure(report, case, "invariance"):
            _assert_invariant(case, inputs)
            report.findings.append(Finding(case.name, "invariance", "both", True))
    if case.same_as is not None:
        with _recording_failure(report, case, "split", "forward"):
            assert_same_bits(results.outputs, tensors_of(case.same_as(**case.inputs_on(device))))
            report.findings.append(Finding(case.name, "split", "forward", True))


def _accuracy(case: Case, results: Results) -> Iterator[Finding]:
    if case.oracle is None:
        return
    wide = {name: _widened(x) for name, x in case.inputs_on(torch.device("cpu")).items()}
    outputs = tensors_of(case.oracle.run(**wide))
    upstream = [_widened(grad) for grad in upstream_gradients(results.outputs)]
    exact = Results(outputs, case.gradients(wide, outputs, upstream))
    bounds = (case.oracle.forward, case.oracle.backward)
    for direction, bound, ours, theirs in zip(DIRECTIONS, bounds, results, exact, strict=True):
        if bound is not None:
            error = max(error_against(a, b, bound.kind) for a, b in zip(ours, theirs, strict=True))
            detail = f"{bound.kind} error {error:.2g}, at most {bound.limit:.2g} allowed"
            passed = error <= bound.limit
            yield Finding(case.name, "accuracy", direction, passed, detail, error, bound)


def _golden(pinned: Hashes | None, case: Case, hashes: dict[str, str]) -> Iterator[Finding]:
    if pinned is None:
        return
    expected = pinned.get(case.name, {})
    for direction in sorted(hashes.keys() | expected.keys()):
        got, wanted = hashes.get(direction, "none"), expected.get(direction, "none")
        detail = f"hash {got[:16]}, expected {wanted[:16]}"
        yield Finding(case.name, "golden", direction, got == wanted, detail)


def _assert_invariant(case: Case, inputs: Inputs) -> None:
    def run(*batch: Tensor) -> Any:
        return case.run(**inputs | dict(zip(case.batched, batch, strict=True)))

    assert_batch_invariant(run, *(inputs[name] for name in case.batched))


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    wide = value.detach().cpu()
    return wide.double().requires_grad_(value.requires_grad) if wide.is_floating_point() else wide


@contextmanager
def _recording_failure(
    report: Report, case: Case, test: str, direction: str = "both"
) -> Iterator[None]:
    """One broken case shouldn't hide what the others show."""
    try:
        yield
    except Exception as error:
        detail = f"{type(error).__name__}: {error}"
        report.findings.append(Finding(case.name, test, direction, False, detail))
