"""A shard's partial state and its merge, for engines with their own communication."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from samebits.core.arguments import check_integer, check_tensor
from samebits.core.library import tracing
from samebits.logprob.calls import Score
from samebits.logprob.checks import check_logits, checked_call, checked_targets
from samebits.logprob.contract import MAX_VOCABULARY
from samebits.logprob.ops import TokenStats, merge_shards, stats_of, summarize_shard


@dataclass(frozen=True)
class PartialStats:
    """One shard's share of `token_stats`. `message`, int64 `[..., words]`, is what others need."""

    message: Tensor
    _call: Score = field(repr=False)
    _backend: str | None = field(repr=False)

    def merge(self, messages: Tensor | Sequence[Tensor]) -> TokenStats:
        """The whole vocabulary's statistics, differentiable in this shard's logits.

        Args:
            messages: every shard's message in the order of their ids, this one's included: a
                sequence, or one tensor `[shards, ..., words]`.
        """
        if isinstance(messages, Tensor):
            messages = messages.unbind() if messages.ndim else []
        if not isinstance(messages, Sequence):
            raise TypeError(f"messages must be a sequence or tensor, got {type(messages).__name__}")
        for message in messages:
            check_tensor("messages", message, (torch.int64,), self.message.device)
        if len(messages) == 0 or any(message.shape != self.message.shape for message in messages):
            shapes = [list(message.shape) for message in messages]
            raise ValueError(f"messages must each be {list(self.message.shape)}, got {shapes}")
        stacked = torch.stack([*messages])
        checks_values = (self._call.validate or stacked.is_cpu) and not tracing()
        if checks_values and not (stacked == self.message).flatten(1).all(1).any():
            raise ValueError("messages must include this shard's own message")
        return stats_of(merge_shards(self._call._replace(messages=stacked), self._backend))


def partial_stats(
    logits: Tensor,
    targets: Tensor,
    *,
    vocab_offset: int,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    inplace_backward: bool = False,
    backend: str | None = None,
) -> PartialStats:
    """Reads the shard of the logits that starts at id `vocab_offset`.

    The other arguments are those of `token_stats`, and the same for every shard.
    """
    check_logits(logits, sharded=True)
    call = checked_call(
        logits,
        checked_targets(targets, logits),
        sharded=True,
        vocab_offset=check_integer("vocab_offset", vocab_offset, 0, MAX_VOCABULARY),
        with_stats=True,
        temperature=temperature,
        ignore_index=ignore_index,
        softcap=softcap,
        mask=mask,
        vocab_size=vocab_size,
        validate=validate,
        inplace_backward=inplace_backward,
    )
    message = summarize_shard(call._replace(logits=logits.detach()), backend).message
    return PartialStats(message, call, backend)
