"""Chooses the backend of a call, from its device, the build and the backend's domain."""

import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from samebits.core import qualification
from samebits.core.availability import why_unavailable
from samebits.core.errors import BackendError, FallbackWarning
from samebits.core.settings import BACKENDS, strict_blocks


@dataclass(frozen=True)
class Choice:
    backend: str
    module: ModuleType
    device: torch.device
    reason: str  # why not a faster backend
    # A backend with a narrower domain than the reference has `unsupported(call) -> reason | None`.
    unsupported: Callable[[Any], str | None] | None


@dataclass(eq=False)
class Operator:
    """An operator package, whose backends are its modules `cuda`, `triton` and `reference`."""

    name: str
    contract: int  # bits change only with this number
    # For a second operator in a distribution: its package there, such as "logprob.linear".
    subpackage: str | None = None
    _usual: dict[tuple[torch.device, str | None], Choice] = field(default_factory=dict, repr=False)
    _warned: bool = field(default=False, repr=False)

    @property
    def package(self) -> str:
        return "samebits." + (self.subpackage or self.name).replace("-", "_")

    @property
    def distribution(self) -> str:
        return "samebits-" + (self.subpackage or self.name).partition(".")[0].replace("_", "-")

    def choose(self, call: Any, device: torch.device, named: str | None) -> Choice:
        choice = self._usual.get((device, named))
        if choice is None:
            choice = self._named(named, device) if named else self._fastest(BACKENDS, device)
            self._usual[device, named] = choice

        while choice.unsupported is not None and (why := choice.unsupported(call)):
            if named or strict_blocks.values:
                rule = "a named backend" if named else "strict mode"
                raise BackendError(
                    f"{self.name} can't run this call on {choice.backend}: {why}; "
                    f"{rule} never falls back"
                )
            slower = BACKENDS[BACKENDS.index(choice.backend) + 1 :]
            choice = self._fastest(slower, device, choice.reason, f"{choice.backend}: {why}")

        if strict_blocks.values:
            self.admit(choice)
        if choice.backend == "reference" and not named and device.type != "cpu":
            self._warn_once(choice)
        return choice

    def admit(self, choice: Choice) -> None:
        """In strict mode, raises unless the choice is qualified."""
        key = (self, choice.backend, choice.device)
        for admitted in strict_blocks.values[-1:]:
            if key not in admitted:
                qualification.require(qualification.describe(*key))
                admitted.add(key)

    def _named(self, backend: str, device: torch.device) -> Choice:
        if why := why_unavailable(self.package, backend, device):
            raise BackendError(f"{self.name} can't run on {backend}: {why}")
        return self._load(backend, device, "" if backend == BACKENDS[0] else "named by the caller")

    def _fastest(self, backends: tuple[str, ...], device: torch.device, *passed: str) -> Choice:
        reasons = [reason for reason in passed if reason]
        for backend in backends:
            why = why_unavailable(self.package, backend, device)
            if why is None and backend == "triton" and device.type == "cpu":
                why = "the interpreter runs only when named"
            if why is None:
                break
            reasons.append(f"{backend}: {why}")
        return self._load(backend, device, "; ".join(reasons))

    def _load(self, backend: str, device: torch.device, reason: str) -> Choice:
        module = importlib.import_module(f"{self.package}.{backend}")
        return Choice(backend, module, device, reason, getattr(module, "unsupported", None))

    def _warn_once(self, choice: Choice) -> None:
        if not self._warned:
            self._warned = True
            message = f"{self.name} runs on its slow reference on {choice.device} ({choice.reason})"
            warnings.warn(message, FallbackWarning, stacklevel=2)
