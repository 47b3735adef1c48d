"""Writes an operator's golden hashes from its CPU reference, or from its kernels on this GPU.

New cases are added. A hash may change or go only together with the contract's number.
"""

import argparse
import json
from dataclasses import replace
from typing import Any

import torch
from release import changed_cases

from samebits.core.check import check_suite
from samebits.core.golden import target_name
from samebits.core.settings import BACKENDS
from samebits.core.suite import Suite, installed_suites


def write_golden(suite: Suite, backend: str = "reference") -> None:
    if suite.golden is None or (suite.portable and backend != "reference"):
        raise SystemExit(f"{suite.operator.name} has no hashes of its own for {backend}")
    device = torch.device("cpu" if backend == "reference" else "cuda")
    report = check_suite(replace(suite, golden=None), backend, device)
    if failed := [finding for finding in report.findings if not finding.passed]:
        raise SystemExit(f"wrong bits can't be pinned: {failed}")
    empty: dict[str, Any] = {"contract": suite.operator.contract, "cases": {}}
    empty |= {"kernels": {}} if suite.tensor_cores else {}
    old = json.loads(suite.golden.read_text()) if suite.golden.exists() else empty
    golden = dict(old if old["contract"] == suite.operator.contract else empty)
    if backend == "reference":
        golden["cases"] = report.hashes
    else:
        golden["kernels"] = golden["kernels"] | {target_name(backend, device): report.hashes}
    if changed := changed_cases(old, golden):
        raise SystemExit(f"bits changed under contract {golden['contract']}: {', '.join(changed)}")
    suite.golden.write_text(json.dumps(golden, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operator")
    parser.add_argument("--backend", choices=BACKENDS, default="reference")
    arguments = parser.parse_args()
    write_golden(installed_suites([arguments.operator])[0], arguments.backend)
