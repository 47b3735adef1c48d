"""What the commands share: the device, tables, JSON and progress."""

import json
import math
import platform
import sys
from collections.abc import Sequence
from typing import Any

import torch

from samebits.core.qualification import device_name, installed_version


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def environment(device: torch.device) -> dict[str, str | None]:
    return {
        "device": device_name(device),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": installed_version("triton"),
        "core": installed_version("samebits-core"),
    }


def print_environment(device: torch.device) -> None:
    facts = environment(device)
    name = facts.pop("device")
    versions = ", ".join(f"{key} {value or 'missing'}" for key, value in facts.items())
    print(f"{name}; {versions}\n")


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A short row's last cell is a remark, and may run across the columns."""
    table = [header, *rows]
    widths = [
        max(len(row[at]) for row in table if at < len(row) - (len(row) < len(header)))
        for at in range(len(header))
    ]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def as_json(document: dict[str, Any]) -> str:
    return json.dumps(_without_infinities(document), indent=2, allow_nan=False)


def print_json(document: dict[str, Any]) -> None:
    print(as_json(document))


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _without_infinities(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_infinities(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_infinities(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
