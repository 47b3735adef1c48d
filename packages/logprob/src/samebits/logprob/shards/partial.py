"""A shard's partial state and its merge, for engines with their own communication."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from samebits.core.arguments import (
    check_integer,
    check_plain_tensor,
    refuse_dtensor,
)
from samebits.core.library import tracing
from samebits.logprob import inplace
from samebits.logprob.calls import Score
from samebits.logprob.checks import check_logits, checked_call, checked_targets
from samebits.logprob.contract import MAX_VOCABULARY
from samebits.logprob.stats import TokenStats, stats_of
from samebits.logprob.steps import merge_shards, summarize_shard

# The call's tensors that `merge` or its backward reads again, and the arguments that they came as.
_READ_AGAIN = {
    "logits": "logits",
    "targets": "targets",
    "mask": "mask",
    "temperatures": "temperature",
}


@dataclass(frozen=True)
class PartialStats:
    """What `partial_stats` has read from one shard of the vocabulary.

    Gather every shard's `message` in any way, and pass them to `merge`.

    Attributes:
        message: `[..., words]` in int64, all that the other shards need from this one.
    """

    message: Tensor
    _call: Score = field(repr=False)
    _backend: str | None = field(repr=False)
    _versions: dict[str, int] = field(default_factory=dict, repr=False)

    def merge(self, messages: Tensor | Sequence[Tensor]) -> TokenStats:
        """The whole vocabulary's statistics, differentiable in this shard's logits.

        Args:
            messages: every shard's message in the order of their ids, this one's included: a
                sequence, or one tensor `[shards, ..., words]`.
        """
        if self._versions:
            check = _check_unchanged
            if torch.compiler.is_compiling():  # a compiled graph doesn't see version counters
                check = torch.compiler.disable(check)
            check(self._call, self._versions)
        if isinstance(messages, Tensor):
            messages = messages.unbind() if messages.ndim else []
        if not isinstance(messages, Sequence):
            raise TypeError(f"messages must be a sequence or tensor, got {type(messages).__name__}")
        for message in messages:
            check_plain_tensor("messages", message, (torch.int64,), self.message.device)
        if len(messages) == 0 or any(message.shape != self.message.shape for message in messages):
            shapes = [list(message.shape) for message in messages]
            raise ValueError(f"messages must each be {list(self.message.shape)}, got {shapes}")
        stacked = torch.stack([*messages])
        checks_values = (self._call.validate or stacked.is_cpu) and not tracing()
        if checks_values and not (stacked == self.message).flatten(1).all(1).any():
            raise ValueError("messages must include this shard's own message")
        scores = merge_shards(self._call._replace(messages=stacked), self._backend)
        if self._call.inplace_backward:
            inplace.run_last(scores.logprob, self._call.logits)
        return stats_of(scores)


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
    """Starts `token_stats` on one shard of the vocabulary, with no process group.

    It reads this rank's logits and exchanges nothing. `PartialStats.merge` gives the result. The
    arguments not listed here are those of `token_stats`, and the same for every shard. No tensor
    among them may be changed before `merge`.

    Args:
        logits: `[..., width]`, this shard's columns.
        targets: ids in the whole vocabulary.
        vocab_offset: the id of this shard's first column.
    """
    check_logits(logits, sharded=True)
    refuse_dtensor("logits", logits)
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
    inplace.accept_as_they_are(logits)
    message = summarize_shard(call._replace(logits=logits.detach()), backend).message
    call, versions = _guarded(call)
    return PartialStats(message, call, backend, versions)


def _guarded(call: Score) -> tuple[Score, dict[str, int]]:
    """Notes each tensor's version. Copies those with none: inference and compiled tensors."""
    versions, copies = {}, {}
    for name in _READ_AGAIN:
        tensor = getattr(call, name)
        if tensor is None:
            continue
        if not (torch.compiler.is_compiling() or tensor.is_inference()):
            versions[name] = tensor._version
        elif name != "logits" or tensor.requires_grad:  # only backward reads the logits
            copies[name] = tensor.clone()
    return call._replace(**copies), versions


def _check_unchanged(call: Score, versions: dict[str, int]) -> None:
    for name, version in versions.items():
        if getattr(call, name)._version != version:
            raise RuntimeError(
                f"{_READ_AGAIN[name]} was changed in place between partial_stats and merge: "
                "pass a copy, or change it after the merge"
            )
