"""One sequence's online softmax in PyTorch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from samebits.attention.calls import Attended, Attention
from samebits.attention.reference import tiles
from samebits.attention.reference.sequences import Sequence
from samebits.core.numerics import LOG2E
from samebits.core.numerics.reference import log


def attend(call: Attention, sequence: Sequence, out: Attended) -> None:
    kv_heads, keys = call.k.shape[2], tiles.keys_of(call, sequence)
    q = tiles.by_key_head(call.q, sequence, kv_heads).flatten(1, 2)
    sinks = tiles.sink_logits(call).view(kv_heads, -1).repeat(1, sequence.queries)
    result, lse = torch.empty_like(q), torch.empty_like(sinks)
    for row in range(0, q.shape[1], tiles.block_rows(call, keys)):
        rows, seen, hidden = tiles.block_at(call, sequence, keys, row)
        logits, _ = tiles.logits_of(call, tiles.finite(q[:, rows]), keys.k[:, seen])
        spoiled = keys.spoiled[:, seen] | ~q[:, None, rows].isfinite().all(3, keepdim=True)
        logits = logits.masked_fill_(spoiled, math.nan).masked_fill_(hidden, -math.inf)
        result[:, rows], lse[:, rows] = _softmax(logits, keys.v[:, seen], sinks[:, rows])
    for whole, part in ((out.result, result + 0.0), (out.lse.mT, lse)):
        target = tiles.by_key_head(whole, sequence, kv_heads)
        target.copy_(part.view(target.shape))


def _softmax(logits: Tensor, v: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' results and log-sums, from `[G, tiles, rows, TILE]` logits."""
    lowest = sinks.clamp(min=torch.finfo(torch.float32).min)
    maxima = torch.cat([lowest[:, None], logits.amax(3)], 1).cummax(1).values[..., None]
    weights = tiles.weight(logits - maxima[:, 1:])
    rescales = tiles.weight(maxima[:, :-1] - maxima[:, 1:]).double()
    # A last channel of ones sums the weights.
    sums = tiles.ordered_product(weights, functional.pad(v, (0, 1), value=1.0)).double()
    total = functional.pad(tiles.weight(sinks - lowest)[..., None].double(), (v.shape[3], 0))
    for rescale, tile in zip(rescales.unbind(1), sums.unbind(1), strict=True):
        total.mul_(rescale).add_(tile)
    result = (total[..., :-1] / total[..., -1:]).float()
    lse = maxima[:, -1, :, 0] + log(total[..., -1]) * LOG2E
    return result.where(result.isfinite().all(2, keepdim=True), math.nan), lse.float()
