"""Check each backend's accuracy, invariance and golden bits, forward and backward."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

import torch

from samebits.core import qualification
from samebits.core.availability import why_gpu_is_unusable, why_unavailable
from samebits.core.check import DIRECTIONS, Report, check_suite
from samebits.core.cli import common
from samebits.core.qualification import Setup
from samebits.core.settings import BACKENDS
from samebits.core.suite import Suite

_HEADER = (
    *("operator", "backend", "device", "ran", "error forward", "error backward"),
    *("invariant", "split", "golden forward", "golden backward", "fingerprint"),
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--qualify", action="store_true", help="record the passes for strict()")


def run(suites: list[Suite], arguments: Namespace) -> int:
    device = arguments.device or common.default_device()
    reports: dict[Setup, Report] = {}
    unavailable: list[dict[str, str]] = []
    for suite in suites:
        name = suite.operator.name
        for backend, where in _targets(arguments, device):
            if why := why_unavailable(suite.operator.package, backend, where):
                unavailable.append({"operator": name, "backend": backend, "reason": why})
                continue
            common.progress(f"checking {name} on {backend} ({where})")
            setup = qualification.describe(suite.operator, backend, where)
            reports[setup] = check_suite(suite, backend, where)

    passed = bool(reports) and all(report.passed for report in reports.values())
    passed = passed and not (arguments.backend and unavailable)
    wants_gpu = arguments.device is None and arguments.backend != ["reference"]
    gpu_problem = why_gpu_is_unusable() if wants_gpu else None
    verdict = "PASSED" if passed else "FAILED"
    if passed and gpu_problem:
        passed = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # hidden on purpose
        verdict = (
            f"{'PASSED' if passed else 'INCOMPLETE'}: only the CPU was checked. This machine has a "
            f"GPU, and torch can't use it: {gpu_problem}"
        )
    if arguments.qualify and not _qualify(reports):
        passed, verdict = False, "FAILED"
    if arguments.json:
        checks = [
            asdict(report) | {"passed": report.passed, "fingerprint": report.fingerprint}
            for report in reports.values()
        ]
        results: dict[str, Any] = {"passed": passed, "checks": checks, "unavailable": unavailable}
        results["gpu_problem"] = gpu_problem
        common.print_json({"environment": common.environment(device), **results})
    else:
        common.print_environment(device)
        _print_reports(list(reports.values()), unavailable)
        print()
        for backend, reason in dict.fromkeys((x["backend"], x["reason"]) for x in unavailable):
            print(f"Not checked on {backend}: {reason}")
        print(verdict if suites else "No operator is installed.")
    return int(not passed)


def _targets(arguments: Namespace, device: torch.device) -> list[tuple[str, torch.device]]:
    """Unless a device is named, a GPU machine also checks the reference on its CPU."""
    targets = [(backend, device) for backend in arguments.backend or BACKENDS]
    if ("reference", device) in targets and arguments.device is None and device.type != "cpu":
        targets.append(("reference", torch.device("cpu")))
    return targets


def _qualify(reports: dict[Setup, Report]) -> bool:
    proved = {setup: report.fingerprint for setup, report in reports.items() if report.passed}
    try:
        qualification.update(proved, failed=reports.keys() - proved.keys())
    except (OSError, qualification.NewerRecordError) as error:
        common.progress(f"can't write the record ({error}); SAMEBITS_QUALIFICATION moves it")
        return False
    common.progress(f"qualified {len(proved)} of {len(reports)} in {qualification.record_path()}")
    return True


def _print_reports(reports: list[Report], unavailable: list[dict[str, str]]) -> None:
    rows = [
        [
            *(report.operator, report.backend, report.device, ", ".join(report.ran) or "nothing"),
            *(_closest_to_bound(report, direction) for direction in DIRECTIONS),
            _tally(report, "invariance", "both"),
            _tally(report, "split", "forward"),
            *(_tally(report, "golden", direction) for direction in DIRECTIONS),
            report.fingerprint,
        ]
        for report in reports
    ]
    rows += [[row["operator"], row["backend"], f"not run: {row['reason']}"] for row in unavailable]
    common.print_table(_HEADER, sorted(rows, key=lambda row: (row[0], BACKENDS.index(row[1]))))
    print("\nErrors are against float64, for the case nearest its bound, as error / bound.")
    for report in reports:
        if not report.findings:
            print(f"FAIL {report.operator} on {report.backend}: its cases compare nothing")
        for finding in report.findings:
            if not finding.passed:
                where = f"{report.operator} on {report.backend}, {finding.case}"
                print(f"FAIL {where}, {finding.test} ({finding.direction}): {finding.detail}")


def _closest_to_bound(report: Report, direction: str) -> str:
    errors = [
        (finding.error, finding.bound.limit)
        for finding in report.findings
        if finding.direction == direction and finding.error is not None and finding.bound
    ]
    if not errors:
        return "-"
    error, limit = max(errors, key=lambda pair: pair[0] / (pair[1] or 1e-300))
    return f"{error:.1e} / {limit:.1e}"


def _tally(report: Report, test: str, direction: str) -> str:
    verdicts = [f.passed for f in report.findings if (f.test, f.direction) == (test, direction)]
    return f"{sum(verdicts)}/{len(verdicts)}" if verdicts else "-"
