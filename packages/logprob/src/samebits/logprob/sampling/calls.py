"""What every backend implements: `draw(call, out)`."""

from typing import NamedTuple

import torch
from torch import Tensor


class Draw(NamedTuple):
    """Tensors other than the logits are contiguous, with shape `[...]`. Each replaces the number
    that follows it."""

    logits: Tensor
    seeds: Tensor  # int32 or int64, as are `positions` and `top_ks`
    positions: Tensor | None
    position: int
    temperatures: Tensor | None  # float32, as are `top_ps` and `min_ps`
    temperature: float
    top_ks: Tensor | None
    top_k: int
    top_ps: Tensor | None
    top_p: float
    min_ps: Tensor | None
    min_p: float
    filtered: bool  # whether any filter was given
    validate: bool


class Drawn(NamedTuple):
    tokens: Tensor
    logprob: Tensor
    filtered_logprob: Tensor
    cutoff: Tensor


RESULT_DTYPES = (torch.int64, torch.float32, torch.float32, torch.float32)


def allocate_drawn(call: Draw, *given: Tensor) -> Drawn:
    shape = call.logits.shape[:-1]
    return Drawn(*(given or [call.logits.new_empty(shape, dtype=each) for each in RESULT_DTYPES]))
