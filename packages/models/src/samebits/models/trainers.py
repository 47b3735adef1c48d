"""The patches that make a trainer's log-probs round as a patched model's logits do."""

import importlib
import sys

from samebits.core.patching import Patch

# A module that is loaded wherever the trainer scores tokens.
_MODULES = {"trl": "trl.trainer.utils", "verl": "verl.utils.torch_functional"}


def imported_trainers() -> list[str]:
    return [name for name, module in _MODULES.items() if module in sys.modules]


def scores_tokens(name: str) -> bool:
    """verl installs an old TRL and imports it, only for a value head."""
    return name != "trl" or "verl" not in imported_trainers()


def patch_trainer(name: str) -> Patch:
    return importlib.import_module(f"samebits.logprob.integrations.{name}").patch()
