"""Patches each model that verl's FSDP engine builds."""

import importlib
from functools import partial
from typing import Any

from torch import Tensor

from samebits.core.patching import Patch, compose, function_site, install
from samebits.logprob.integrations.verl import patch as patch_logprobs
from samebits.logprob.integrations.verl import scaled_logits
from samebits.models import patch as patch_model

__all__ = ["patch"]

_ENGINE = "verl.workers.engine.fsdp.transformer_impl"
_MODELS = "verl.models.transformers.monkey_patch"


def patch(**options: Any) -> Patch:
    """Call it in every worker process, before the engine is made.

    Args:
        options: those of `samebits.models.patch`. Undoing this leaves the models patched.
    """
    theirs = importlib.import_module(_MODELS).apply_monkey_patch
    prepare = function_site(_MODELS, "apply_monkey_patch", theirs)
    options = {"theirs": getattr(theirs, "original", theirs), "options": options}
    sites = [
        prepare._replace(function=_prepare, options=options),
        function_site(_ENGINE, "_scale_logits_by_temperature", _scale),
    ]
    return compose(patch_logprobs, partial(install, sites, wanted="verl's FSDP engine"))


def _prepare(*args: Any, theirs: Any, options: dict[str, Any], **kwargs: Any) -> None:
    theirs(*args, **kwargs)
    patch_model(args[0] if args else kwargs["model"], **options)


def _scale(logits: Tensor, temperature: Tensor, *, is_unit_temperature: bool) -> Tensor:
    return logits if is_unit_temperature else scaled_logits(logits, temperature.clamp(min=1e-8))
