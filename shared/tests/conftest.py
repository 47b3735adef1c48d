import importlib
import json
from pathlib import Path

import pytest

import samebits
from samebits.core.cli import main


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """The toy operator, installed for one test, with an empty qualification record."""
    folder = Path(__file__).parent / "toy"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(samebits, "__path__", [*samebits.__path__, str(folder / "samebits")])
    monkeypatch.setenv("SAMEBITS_QUALIFICATION", str(tmp_path / "cache" / "record.json"))
    module = importlib.import_module("samebits.toy")
    monkeypatch.setattr(module.TOY, "_usual", {})
    monkeypatch.setattr(module.TOY, "_warned", False)
    return module


@pytest.fixture
def run_json(capsys):
    """Runs a command with --json, and returns its exit status and document."""

    def run(*arguments):
        status = main([*arguments, "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run
