"""A vocabulary shard's message, and the merge of all shards' messages."""

import math

import torch
from torch import Tensor

from samebits.core.layout import row_batches
from samebits.logprob.calls import Message, Score, Scores, shard_span
from samebits.logprob.contract import BINS, GROUP
from samebits.logprob.message import EDGES, LARGEST, PICKED, START, STOP
from samebits.logprob.reference.elements import capped
from samebits.logprob.reference.forward import row_options, write_scores
from samebits.logprob.reference.summary import Part, merge_parts, sum_groups


def summarize(call: Score, out: Message) -> None:
    span, words = shard_span(call), out.message.view(-1, out.message.shape[-1])
    words[:, START], words[:, STOP] = span
    words[:, LARGEST] = _bits(words.new_full((), -math.inf, dtype=torch.float32))
    if len(words) == 0 or span.width == 0:
        return
    all_options, body_end = row_options(call), span.width - span.tail
    for rows, index in row_batches(call.logits):
        options = all_options.of(rows)
        read = (options.live & options.usable)[:, None]
        z = capped(call.logits[None][index][:, : span.width], call.softcap)
        body = torch.where(read, z[:, span.head : body_end], -math.inf)
        part = sum_groups(body, options.scale, call.with_stats)
        words[rows, :LARGEST], words[rows, LARGEST] = part.rings.flatten(1), _bits(part.largest)

        z = torch.where(read, z, 0.0)
        edges = z.new_zeros(len(z), 2, GROUP)
        edges[:, 0, span.start % GROUP :][:, : span.head] = z[:, : span.head]
        edges[:, 1, : span.tail] = z[:, body_end:]
        words[rows, EDGES:PICKED] = edges.flatten(1).view(torch.int64)
        held = options.scored & (options.targets >= span.start) & (options.targets < span.stop)
        picked = z.gather(1, torch.where(held, options.targets - span.start, 0))
        words[rows, PICKED:] = torch.where(held, _bits(picked), 0)


def merge(call: Score, out: Scores) -> None:
    assert call.messages is not None
    if call.messages.numel() == 0:
        return
    words = call.messages.view(len(call.messages), -1, call.messages.shape[-1])
    starts, stops, options = words[..., START, None], words[..., STOP, None], row_options(call)

    cut = sum_groups(_cut_groups(words), options.scale, call.with_stats)
    largest = torch.cat([_floats(words[..., LARGEST]), cut.largest[None]])
    rings = torch.cat([words[..., :LARGEST].unflatten(-1, (3, BINS)), cut.rings[None]])
    part = merge_parts(Part(largest, rings), options.scale)

    held = (options.targets >= starts) & (options.targets < stops)
    z = _floats(torch.where(held, words[..., PICKED:], 0).sum(0))
    in_order = (starts == torch.cat([torch.zeros_like(stops[:1]), stops[:-1]])).all(0)
    if call.vocab_size:
        in_order &= stops[-1] == call.vocab_size
    write_scores(call, out, slice(None), options, options.bad(stops[-1]) | ~in_order[:, 0], part, z)


def _cut_groups(words: Tensor) -> Tensor:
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
