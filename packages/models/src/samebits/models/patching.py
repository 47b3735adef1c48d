"""`patch`, which hands a model to the code for its framework."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from samebits.core.arguments import check_choice
from samebits.core.patching import PatchError
from samebits.models.handle import ModelPatch, OnUncovered


def patch(
    model: Any, *, dtype: torch.dtype | None = None, on_uncovered: OnUncovered = "warn"
) -> ModelPatch:
    """Makes a model's results the same in rollout and in training, bit for bit.

    The model is changed in place: its layers run samebits' operators, and its parameters and
    checkpoints stay as they are.

    In a transformers model, a token's logits then depend only on the weights and on its own
    sequence up to it, and are float32. If TRL or verl is imported, now or later, its log-prob
    functions are replaced too.

    In a diffusers transformer, a sample's velocity depends only on the weights and on its own
    inputs. A pipeline's text encoders and VAE stay as they are.

    Args:
        model: a transformers model, a diffusers transformer, a wrapper around either, or a
            diffusers pipeline.
        dtype: the type to compute in, `torch.bfloat16` or `torch.float16`, whatever type the
            weights have. None takes autocast's type, and without autocast the weights' own. Set it
            for float32 weights if rollout or training may run outside autocast.
        on_uncovered: what to do if a part of the model can't be made exact. `"warn"` gives an
            `UncoveredWarning`, `"raise"` gives a `PatchError` and leaves the model as it was, and
            `"ignore"` only lists the part in the handle.

    Returns:
        A handle, whose `uncovered` lists those parts and whose `undo()` removes the patch.

    Raises:
        PatchError: if the model has no layer that the patch knows, or is set up in a way that it
            can't follow. Nothing is changed.
    """
    check_options(dtype, on_uncovered)
    # Each framework is an extra, and may be the only one that is installed.
    if _is_from_diffusers(model):
        from samebits.models.diffusers.coverage import cover as cover_diffusers

        return cover_diffusers(model, dtype=dtype, on_uncovered=on_uncovered)
    from samebits.models.transformers.coverage import cover

    return cover(model, dtype=dtype, on_uncovered=on_uncovered)


def check_options(dtype: torch.dtype | None, on_uncovered: OnUncovered) -> None:
    check_choice("dtype", dtype, (None, torch.bfloat16, torch.float16))
    check_choice("on_uncovered", on_uncovered, ("warn", "raise", "ignore"))


def _is_from_diffusers(model: Any) -> bool:
    """Whether it is one of diffusers' pipelines or models, or a wrapper around such a model."""
    if not isinstance(model, nn.Module):
        is_pipeline = _has_base(model, "diffusers", "DiffusionPipeline", "ModularPipeline")
        if not is_pipeline:
            raise TypeError(
                "model must be a torch.nn.Module or a diffusers pipeline, got "
                f"{type(model).__name__}"
            )
        return True
    models = list(_outermost_models(model))
    from_diffusers = [x for x in models if _has_base(x, "diffusers", "ModelMixin")]
    if len(from_diffusers) in (0, len(models)):
        return bool(from_diffusers)
    from samebits.models.diffusers.families import family_of

    if any(map(family_of, from_diffusers)):
        raise PatchError(
            f"this {type(model).__name__} holds both a transformers model and a diffusers "
            "transformer: pass the one to patch, or each in turn"
        )
    return False


def _outermost_models(module: nn.Module) -> Iterator[nn.Module]:
    if _has_base(module, "transformers", "PreTrainedModel") or _has_base(
        module, "diffusers", "ModelMixin"
    ):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _has_base(value: object, package: str, *names: str) -> bool:
    """As `isinstance`, with no import."""
    bases = type(value).__mro__
    return any(x.__name__ in names and x.__module__.startswith(f"{package}.") for x in bases)
