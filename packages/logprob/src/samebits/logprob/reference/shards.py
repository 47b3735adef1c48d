"""A vocabulary shard's message (see message.py), and the merge of all shards' messages.

A shard sums only the groups that lie wholly in it. It sends the logits of its head (the end of a
group that an earlier shard began) and of its tail (the start of one that a later shard ends).
"""

import math

import torch
from torch import Tensor

from samebits.core.layout import row_batches
from samebits.logprob.calls import Message, Score, Scores, shard_span
from samebits.logprob.contract import BINS, GROUP
from samebits.logprob.message import EDGES, LARGEST, PICKED, START, STOP
from samebits.logprob.reference.elements import capped
from samebits.logprob.reference.forward import row_options, write_state, write_targets
from samebits.logprob.reference.summary import Part, merge_parts, sum_groups


def summarize(call: Score, out: Message) -> None:
    span, words = shard_span(call), out.message.view(-1, out.message.shape[-1])
    words[:, START], words[:, STOP] = span
    words[:, LARGEST] = _bits(words.new_full((), -math.inf, dtype=torch.float32))
    if len(words) == 0 or span.width == 0:
        return
    all_options, body_end = row_options(call), span.width - span.tail
    for rows, index in row_batches(call.logits):
        options = all_options.select(rows)
        read = (options.active & options.temperature_ok)[:, None]
        z = capped(call.logits[None][index][:, : span.width], call.softcap)
        body = torch.where(read, z[:, span.head : body_end], -math.inf)
        part = sum_groups(body, options.scale, call.with_stats)
        words[rows, :LARGEST], words[rows, LARGEST] = part.rings.flatten(1), _bits(part.max_logit)

        z = torch.where(read, z, 0.0)
        edges = z.new_zeros(len(z), 2, GROUP)
        edges[:, 0, span.start % GROUP :][:, : span.head] = z[:, : span.head]
        edges[:, 1, : span.tail] = z[:, body_end:]
        words[rows, EDGES:PICKED] = edges.flatten(1).view(torch.int64)
        in_shard = options.scored & (options.targets >= span.start) & (options.targets < span.stop)
        target_logits = z.gather(1, torch.where(in_shard, options.targets - span.start, 0))
        words[rows, PICKED:] = torch.where(in_shard, _bits(target_logits), 0)


def merge(call: Score, out: Scores) -> None:
    assert call.messages is not None
    if call.messages.numel() == 0:
        return
    words = call.messages.view(len(call.messages), -1, call.messages.shape[-1])
    starts, stops, options = words[..., START, None], words[..., STOP, None], row_options(call)

    split = sum_groups(_split_groups(words), options.scale, call.with_stats)
    max_logit = torch.cat([_floats(words[..., LARGEST]), split.max_logit[None]])
    rings = torch.cat([words[..., :LARGEST].unflatten(-1, (3, BINS)), split.rings[None]])
    part = merge_parts(Part(max_logit, rings), options.scale)

    in_shard = (options.targets >= starts) & (options.targets < stops)
    z = _floats(torch.where(in_shard, words[..., PICKED:], 0).sum(0))
    in_order = (starts == torch.cat([torch.zeros_like(stops[:1]), stops[:-1]])).all(0)
    if call.vocab_size:
        in_order &= stops[-1] == call.vocab_size
    invalid = options.invalid(stops[-1]) | ~in_order[:, 0]
    write_targets(out, options, write_state(call, out, options, invalid, part), z)


def _split_groups(words: Tensor) -> Tensor:
    """`[rows, shards * 32]`: each shard's tail, completed by the heads of the shards after it."""
    starts, stops = words[..., START, None], words[..., STOP, None]
    heads, tails = words[..., EDGES:PICKED].contiguous().view(torch.float32).chunk(2, -1)
    first = stops - stops % GROUP
    ids = first + torch.arange(GROUP, device=words.device)
    groups = torch.where(ids < stops, tails, -math.inf)
    for start, stop, head in zip(starts, stops, heads, strict=True):
        groups = torch.where((ids >= stops) & (ids >= start) & (ids < stop), head, groups)
    has_tail = (starts <= first) & (first < stops)
    return torch.where(has_tail, groups, -math.inf).transpose(0, 1).flatten(1)


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int32).long()


def _floats(words: Tensor) -> Tensor:
    return words.int().view(torch.float32)
