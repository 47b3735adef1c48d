"""One sequence's gradients in PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from samebits.attention.calls import AttentionGrad, Grads
from samebits.attention.reference import tiles
from samebits.attention.reference.sequences import Sequence
from samebits.attention.reference.tiles import TILE
from samebits.core.numerics import f32


def differentiate(call: AttentionGrad, sequence: Sequence, delta: Tensor, out: Grads) -> None:
    """`delta` is `[B, H, T]`: each result's product with its upstream gradient."""
    kv_heads, keys, scale = call.k.shape[2], tiles.keys_of(call, sequence), f32(call.scale)
    q, upstream, lse, delta = (
        tiles.by_key_head(x, sequence, kv_heads).flatten(1, 2)
        for x in (call.q, call.upstream, call.lse.mT, delta.mT)
    )
    q, upstream = tiles.finite(q), tiles.finite(upstream)
    grad_q, grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float64) for x in (q, keys.k, keys.v))
    for row in range(0, q.shape[1], tiles.block_rows(call, keys)):
        rows, seen, hidden = tiles.block_at(call, sequence, keys, row)
        logits, capped = tiles.logits_of(call, q[:, rows], keys.k[:, seen])
        weights = tiles.weight(logits - lse[:, None, rows, None])
        grad_weights = tiles.ordered_product(upstream[:, None, rows], keys.v[:, seen].mT)
        grad_logits = weights * (grad_weights - delta[:, None, rows, None])
        if call.softcap is not None:
            grad_logits *= 1 - capped * capped
        weights, grad_logits = weights.masked_fill_(hidden, 0), grad_logits.masked_fill_(hidden, 0)
        _add_in_order(grad_q[:, rows], tiles.ordered_product(grad_logits, keys.k[:, seen]))
        _add_in_order(grad_k[:, seen], _sums_of_row_tiles(grad_logits, q[:, rows]))
        _add_in_order(grad_v[:, seen], _sums_of_row_tiles(weights, upstream[:, rows]))

    target = tiles.by_key_head(out.grad_q, sequence, kv_heads)
    target.copy_((grad_q * scale).float().view(target.shape))
    start = max(keys.first, 0)
    rows = slice(sequence.key_start + start, sequence.key_start + sequence.keys)
    for target, grad in ((out.grad_k, grad_k * scale), (out.grad_v, grad_v)):
        real = grad.flatten(1, 2)[:, start - keys.first : sequence.keys - keys.first]
        target[sequence.batch, rows] = real.transpose(0, 1).float()


def _sums_of_row_tiles(scores: Tensor, x: Tensor) -> Tensor:
    """From `[G, tiles, rows, TILE]` and `[G, rows, D]`, `[G, row tiles, tiles, TILE, D]`."""
    size = min(x.shape[1], TILE)
    padding = (0, 0, 0, -x.shape[1] % size)
    scores, x = (functional.pad(y, padding).unflatten(-2, (-1, size)) for y in (scores, x))
    return tiles.ordered_product(scores.transpose(1, 2).mT, x[:, :, None])


def _add_in_order(total: Tensor, parts: Tensor) -> None:
    for part in parts.unbind(1):
        total += part
