"""Experts, each split by the output columns of both its products."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from samebits.vllm.served.ranks import Ranks
from samebits.vllm.served.shards import Shards


def split_experts(experts: Any, ranks: Ranks, shards: Shards) -> None:
    """If the columns don't split evenly, every rank computes them all."""
    dim = 2 if experts.is_transposed else 1
    width, hidden = experts.gate_up_proj.shape[dim] // 2, experts.down_proj.shape[dim]
    if not (ranks.can_split(width) and ranks.can_split(hidden)):
        ranks = Ranks()
    gate = ranks.share(width)
    up = slice(gate.start + width, gate.stop + width)
    gate_up = (gate, up) if experts.is_concatenated else (ranks.share(width, 2),)
    for name, ranges in (("gate_up_proj", gate_up), ("down_proj", (ranks.share(hidden),))):
        shards.allocate(experts, name, dim, *ranges)
        if experts.has_bias:
            shards.allocate(experts, f"{name}_bias", 1, *ranges)
    if ranks.size > 1:
        for method in ("_apply_gate", "forward"):
            vars(experts)[method] = partial(_gathered, getattr(experts, method), ranks)


def _gathered(function: Callable[..., Tensor], ranks: Ranks, *args: Any, **kwargs: Any) -> Tensor:
    return ranks.gather(function(*args, **kwargs))
