"""Show the installed operators, which backends can run here, and which are qualified."""

from argparse import ArgumentParser, Namespace
from typing import Any

import torch

from samebits.core import qualification
from samebits.core.availability import NOT_BUILT, why_no_extension, why_no_triton, why_unavailable
from samebits.core.cli import common
from samebits.core.dispatch import Operator
from samebits.core.errors import QualificationError
from samebits.core.settings import BACKENDS
from samebits.core.suite import Suite


def add_arguments(parser: ArgumentParser) -> None:
    """It has only the common ones."""


def run(suites: list[Suite], arguments: Namespace) -> int:
    device = arguments.device or common.default_device()
    try:
        proofs, record_error = qualification.read(), None
    except QualificationError as error:
        proofs, record_error = {}, str(error)
    rows = [
        _describe(suite.operator, backend, device, proofs)
        for suite in suites
        for backend in arguments.backend or BACKENDS
    ]
    if arguments.json:
        record = {"path": str(qualification.record_path()), "error": record_error}
        common.print_json(
            {"environment": common.environment(device), "record": record, "backends": rows}
        )
    else:
        common.print_environment(device)
        header = ("operator", "version", "contract", "backend", "status")
        table = [[*(str(row[key]) for key in header[:-1]), _status(row)] for row in rows]
        common.print_table(header, table)
        if any(row["not_installed"] == NOT_BUILT for row in rows):
            print(f"\nSome operators were {NOT_BUILT}")
        print("\n" + (record_error or f"Qualification record: {qualification.record_path()}"))
    missing = arguments.backend and any(row["unavailable"] for row in rows)
    return int(bool(missing or record_error or not rows))


def _describe(
    operator: Operator, backend: str, device: torch.device, proofs: dict[qualification.Setup, str]
) -> dict[str, Any]:
    setup = qualification.describe(operator, backend, device)
    return {
        "operator": operator.name,
        "version": setup.package,
        "contract": operator.contract,
        "backend": backend,
        "unavailable": why_unavailable(operator.package, backend, device),
        "not_installed": _why_not_installed(operator, backend),
        "qualified": setup in proofs,
        "fingerprint": proofs.get(setup),
    }


def _why_not_installed(operator: Operator, backend: str) -> str | None:
    """What would keep the backend from running even on a GPU."""
    if backend == "cuda":
        return why_no_extension(operator.package)
    return why_no_triton() if backend == "triton" else None


def _status(row: dict[str, Any]) -> str:
    if row["unavailable"]:
        reasons = dict.fromkeys(filter(None, (row["unavailable"], row["not_installed"])))
        return "unavailable: " + "; ".join(reasons).replace(NOT_BUILT, "built without CUDA")
    return f"qualified, bits {row['fingerprint']}" if row["qualified"] else "ready, not qualified"
