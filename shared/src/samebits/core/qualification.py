"""The record of what `samebits check --qualify` has proved. docs/backends.md gives its format."""

import hashlib
import importlib
import json
import os
import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Protocol

import torch
from filelock import FileLock

from samebits.core.errors import QualificationError
from samebits.core.files import write_atomically

FORMAT = 1


class NewerRecordError(QualificationError):
    """A later release wrote the record."""


class Versioned(Protocol):
    """What a proof needs to know of an operator."""

    name: str
    contract: int

    @property
    def package(self) -> str: ...

    @property
    def distribution(self) -> str: ...


@dataclass(frozen=True)
class Setup:
    """Everything that a proof depends on."""

    operator: str
    backend: str
    device: str
    machine: str
    contract: int
    package: str
    core: str
    torch: str
    triton: str | None
    build: str

    @property
    def subject(self) -> tuple[str, str, str, str]:
        """What is proved. A new proof of the same subject replaces the old one."""
        return self.operator, self.backend, self.device, self.machine


def describe(operator: Versioned, backend: str, device: torch.device) -> Setup:
    return Setup(
        operator=operator.name,
        backend=backend,
        device=device_name(device),
        machine=platform.node(),
        contract=operator.contract,
        package=metadata.version(operator.distribution),
        core=metadata.version("samebits-core"),
        torch=str(torch.__version__),
        triton=installed_version("triton"),
        build=_build_digest(".".join(operator.package.split(".")[:2])),
    )


def record_path() -> Path:
    if path := os.environ.get("SAMEBITS_QUALIFICATION"):
        return Path(path)
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home) / "samebits" / "qualification.json"


def require(setup: Setup) -> None:
    """Raise unless the record proves exactly this setup."""
    what = f"{setup.operator} on {setup.backend} ({setup.device})"
    proof = next((known for known in read() if known.subject == setup.subject), None)
    if proof is None:
        raise _refusal(f"{what} is not qualified on this machine")
    then, now = asdict(proof), asdict(setup)
    changes = [f"{key} was {then[key]}, is {now[key]}" for key in now if then[key] != now[key]]
    if changes:
        raise _refusal(f"the qualification of {what} is stale ({'; '.join(changes)})")


def read() -> dict[Setup, str]:
    """Each proved setup, with the fingerprint of the bits that it returned."""
    try:
        record = json.loads(record_path().read_bytes())
        if record["format"] > FORMAT:
            raise NewerRecordError(
                f"{record_path()} has format {record['format']}, from a newer samebits, and this "
                f"one knows format {FORMAT}: upgrade, or set SAMEBITS_QUALIFICATION to another file"
            )
        if record["format"] != FORMAT:
            raise ValueError(f"its format is {record['format']!r}")
        if record["checksum"] != _checksum(record["entries"]):
            raise ValueError("its checksum doesn't match")
        names = [field.name for field in fields(Setup)]
        return {
            Setup(*(entry[name] for name in names)): entry["fingerprint"]
            for entry in record["entries"]
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _refusal(f"the record is damaged ({type(error).__name__}: {error})") from error


def update(proved: dict[Setup, str], failed: Iterable[Setup] = ()) -> None:
    """Add proofs and withdraw failed ones, keeping the rest.

    A damaged record starts afresh. One of a newer format is left as it is, and raises.
    """
    path = record_path().resolve()  # so that every link to it takes the same lock
    path.parent.mkdir(parents=True, exist_ok=True)
    replaced = {setup.subject for setup in (*proved, *failed)}
    with FileLock(f"{path}.lock"):  # the ranks of a job may all qualify at once
        try:
            kept = {setup: bits for setup, bits in read().items() if setup.subject not in replaced}
        except NewerRecordError:
            raise
        except QualificationError as error:
            if isinstance(error.__cause__, OSError):  # it may be whole, and only unreadable
                raise error.__cause__ from None
            kept = {}
        entries = [asdict(setup) | {"fingerprint": bits} for setup, bits in (kept | proved).items()]
        record = {"format": FORMAT, "entries": entries, "checksum": _checksum(entries)}
        write_atomically(path, json.dumps(record, indent=2) + "\n")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}"
    return device.type


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _refusal(cause: str) -> QualificationError:
    return QualificationError(
        f"strict mode: {cause}. Run `samebits check --qualify` here to renew {record_path()}"
    )


def _checksum(entries: object) -> str:
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


@cache
def _build_digest(package: str) -> str:
    """Edits and rebuilds change no version number, so a proof also covers the code itself."""
    folders = [
        Path(folder)
        for name in ("samebits.core", package)
        for folder in importlib.import_module(name).__path__
    ]
    files = {path for folder in folders for kind in ("*.py", "*.so") for path in folder.rglob(kind)}
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
