"""A model's patch, and how it reports what it leaves."""

import re
import sys
import traceback
import warnings
from typing import Literal

from samebits.core.patching import Patch, PatchError

OnUncovered = Literal["warn", "raise", "ignore"]


class UncoveredWarning(UserWarning):
    """Parts of a patched model may still give different results in rollout and in training."""


class ModelPatch(Patch):
    """The handle that `patch` returns. `undo()` removes the patch, as leaving a `with` block does.

    Attributes:
        uncovered: the modules that may still give different results in rollout and in training,
            as a dict from each one's name to the reason. It is empty if the whole model is exact.
            What a later call finds, such as dropout in a new adapter, is added to it.
    """

    uncovered: dict[str, str]


def report(uncovered: dict[str, str], action: OnUncovered) -> None:
    if not uncovered or action == "ignore":
        return
    message = "these parts may still drift:\n" + "\n".join(f"  {x}" for x in summary(uncovered))
    if action == "raise":
        raise PatchError(message)
    warnings.warn(message, UncoveredWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """Counted from `report`, the first frame that isn't samebits' own."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    return next((at for at, name in enumerate(packages, 1) if name != "samebits"), 1)


def summary(uncovered: dict[str, str]) -> list[str]:
    """A line for each kind of part, since a model repeats its layers."""
    alike: dict[tuple[str, str], list[str]] = {}
    for name, reason in uncovered.items():
        alike.setdefault((re.sub(r"\.\d+", "", name), reason), []).append(name)
    return [
        f"{first}{f' and {len(others)} like it' if others else ''}: {reason}"
        for (_, reason), (first, *others) in alike.items()
    ]
