"""Scores a row whose shards lie on the ranks of process groups."""

from collections.abc import Sequence

from torch.distributed import ProcessGroup

from samebits.core.op import Given
from samebits.logprob.calls import Score, Scores
from samebits.logprob.shards.exchange import check_group, exchanged_offset, gathered
from samebits.logprob.steps import merge_shards, summarize_shard


def score_in_group(
    call: Score, group: ProcessGroup, backend: str | None, out: Given = ()
) -> Scores:
    check_group(group)
    if call.vocab_offset is None:
        offset = exchanged_offset(call.logits.shape[-1], call.logits.device, group)
        call = call._replace(vocab_offset=offset)
    return score_in_groups(call, [group], backend, out)


def score_in_groups(
    call: Score, groups: Sequence[ProcessGroup], backend: str | None, out: Given = ()
) -> Scores:
    """Each group cuts the shards of the one before it."""
    messages = summarize_shard(call._replace(logits=call.logits.detach()), backend).message[None]
    for group in reversed(groups):
        messages = gathered(messages, group)
    return merge_shards(call._replace(messages=messages), backend, out)
