"""The one call."""

import torch
from torch import nn

from samebits.core.arguments import check_choice
from samebits.models.handle import ModelPatch, OnUncovered


def patch(
    model: nn.Module, *, dtype: torch.dtype | None = None, on_uncovered: OnUncovered = "warn"
) -> ModelPatch:
    """Makes a token's logits depend only on the weights and on its own sequence up to it.

    `generate` and the training pass then agree bit for bit. The logits become float32. If TRL or
    verl is imported, now or later, its log-prob functions are replaced too.

    Args:
        model: a transformers model, or a wrapper around one.
        dtype: the type to compute in, `torch.bfloat16` or `torch.float16`, whatever the weights'
            is. None takes autocast's, and without autocast the weights' own.
        on_uncovered: what to do if a part may still drift. "raise" leaves the model as it was.
    """
    from samebits.models.transformers.coverage import cover  # transformers is an extra

    check_choice("dtype", dtype, (None, torch.bfloat16, torch.float16))
    check_choice("on_uncovered", on_uncovered, ("warn", "raise", "ignore"))
    return cover(model, dtype=dtype, on_uncovered=on_uncovered)
