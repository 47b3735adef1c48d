"""Plays every shard of a call in one process, for `samebits check` and `samebits bench`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from samebits.logprob.shards.partial import partial_stats
from samebits.logprob.stats import TokenStats


def in_shards(logits: Tensor, targets: Tensor, cuts: Sequence[int], **options: Any) -> TokenStats:
    """`token_stats`, with a new shard at each of `cuts`. Every shard gets its own gradient."""
    bounds = [0, *cuts, logits.shape[-1]]
    pieces = logits.split([stop - start for start, stop in pairwise(bounds)], -1)
    shards = [
        partial_stats(piece, targets, vocab_offset=start, **options)
        for piece, start in zip(pieces, bounds, strict=False)
    ]
    messages = torch.stack([shard.message for shard in shards])
    merged = [shard.merge(messages) for shard in shards]
    return TokenStats(
        _Replicas.apply(*[stats.logprob for stats in merged]),
        _Replicas.apply(*[stats.entropy for stats in merged]),
        _Replicas.apply(*[stats.logsumexp for stats in merged]),
        _Replicas.apply(*[stats.sum_p_squared for stats in merged]),
    )


class _Replicas(torch.autograd.Function):
    """One of several equal tensors. Each gets the whole gradient, as each rank's copy would."""

    @staticmethod
    def forward(ctx: Any, *replicas: Tensor) -> Tensor:
        ctx.count = len(replicas)
        return replicas[-1].clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads * ctx.count
