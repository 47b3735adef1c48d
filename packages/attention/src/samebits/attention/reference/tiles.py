"""What forward and backward share in PyTorch: tiles of keys, ordered products and the logits.

A row is a query's head. The rows that share a key head are numbered by query, and then by head.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from samebits.attention.calls import Attention, AttentionGrad
from samebits.attention.reference.sequences import Sequence
from samebits.core.numerics import LOG2E, f32
from samebits.core.numerics.reference import exp2_bounded

TILE = 64  # keys or rows that are summed in float32, before the sum goes on in float64

_LEAST_EXPONENT = -125.0
_TANH_SERIES = tuple(map(f32, (62 / 2835, -17 / 315, 2 / 15, -1 / 3)))
_TANH_SERIES_BELOW = 0.25


class Keys(NamedTuple):
    """Whole tiles of a sequence, with zeros for what isn't there or isn't finite."""

    k: Tensor  # [G, tiles, TILE, D], in float32
    v: Tensor
    spoiled: Tensor  # [G, tiles, 1, TILE]
    first: int  # the number in its sequence of the first tile's first key, which may be below 0


class Block(NamedTuple):
    """Some rows of a sequence, and the tiles of its `Keys` that they see."""

    rows: slice
    tiles: slice
    hidden: Tensor  # [tiles, rows, TILE]


def scales(call: Attention | AttentionGrad) -> tuple[float, float]:
    """The factors before and after the soft cap's tanh, to logits of base 2. 0 for no cap."""
    if call.softcap is None:
        return f32(f32(call.scale) * LOG2E), 0.0
    return f32(f32(call.scale) / f32(call.softcap)), f32(f32(call.softcap) * LOG2E)


def sink_logits(call: Attention | AttentionGrad) -> Tensor:
    if call.sinks is None:
        return call.q.new_full((call.q.shape[2],), -math.inf, dtype=torch.float32)
    return call.sinks.float() * f32(LOG2E)


def seen_keys(call: Attention | AttentionGrad, sequence: Sequence, query: int) -> range:
    end = sequence.keys - sequence.queries + query + 1 if call.causal else sequence.keys
    return range(max(end - (call.window or end), 0), end)


def keys_of(call: Attention | AttentionGrad, sequence: Sequence) -> Keys:
    start = seen_keys(call, sequence, 0).start
    if isinstance(call, Attention) and call.block_table is not None:
        k, v = (_paged(x, call.block_table, sequence, start) for x in (call.k, call.v))
    else:
        rows = slice(sequence.key_start + start, sequence.key_start + sequence.keys)
        k, v = call.k[sequence.batch, rows], call.v[sequence.batch, rows]
    before = (start + sequence.dropped_keys) % TILE
    padding = (0, 0, before, -(before + len(k)) % TILE)
    k, v = (functional.pad(x.transpose(0, 1), padding).unflatten(1, (-1, TILE)) for x in (k, v))
    spoiled = ~(k.isfinite() & v.isfinite()).all(3)
    return Keys(finite(k), finite(v), spoiled[:, :, None], start - before)


def _paged(pool: Tensor, block_table: Tensor, sequence: Sequence, start: int) -> Tensor:
    numbers = torch.arange(start, sequence.keys, device=pool.device)
    if len(pool) == 0:
        return pool.new_full((len(numbers), *pool.shape[2:]), math.nan)
    pages = block_table[sequence.number, numbers // pool.shape[1]]
    known = pages.clamp(0, len(pool) - 1)
    return pool[known, numbers % pool.shape[1]].where((pages == known)[:, None, None], math.nan)


def finite(x: Tensor) -> Tensor:
    """For a product, in which a weight of 0 must hide anything."""
    return x.float().nan_to_num(0, 0, 0)


def by_key_head(x: Tensor, sequence: Sequence, kv_heads: int) -> Tensor:
    """A view of `[B, T, H, ...]` as the sequence's `[G, queries, H / G, ...]`."""
    queries = x[sequence.batch].narrow(0, sequence.query_start, sequence.queries)
    return queries.unflatten(1, (kv_heads, -1)).transpose(0, 1)


def block_rows(call: Attention | AttentionGrad, keys: Keys) -> int:
    """Whole tiles of rows, whose scores fill a CPU's cache or hide a GPU's launches."""
    kv_heads, tiles, _, head_size = keys.k.shape
    if call.window is not None:
        tiles = min(tiles, call.window // TILE + 8)
    room = 2**17 if call.q.is_cpu else 2**24
    return max(room // (kv_heads * tiles * TILE * max(head_size, TILE)), 1) * TILE


def block_at(call: Attention | AttentionGrad, sequence: Sequence, keys: Keys, row: int) -> Block:
    group, device = call.q.shape[2] // call.k.shape[2], call.q.device
    end = min(row + block_rows(call, keys), sequence.queries * group)
    first = (seen_keys(call, sequence, row // group).start - keys.first) // TILE
    last = (seen_keys(call, sequence, (end - 1) // group)[-1] - keys.first) // TILE
    numbers = keys.first + torch.arange(first * TILE, (last + 1) * TILE, device=device)
    queries = torch.arange(row, end, device=device)[:, None] // group
    ends = sequence.keys - (sequence.queries - 1 - queries) * call.causal
    starts = (ends - (call.window or sequence.keys)).clamp(min=0)
    numbers = numbers.view(-1, 1, TILE)
    return Block(slice(row, end), slice(first, last + 1), (numbers < starts) | (numbers >= ends))


def ordered_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` with each product and sum rounded, in ascending order. A library's order varies."""
    columns = a.movedim(-1, 0).contiguous().unsqueeze(-1)
    rows = b.movedim(-2, 0).contiguous().unsqueeze(-2)
    total = columns[0] * rows[0] + 0.0
    term = torch.empty_like(total)
    for column, row in zip(columns[1:], rows[1:], strict=True):
        total += torch.mul(column, row, out=term)
    return total


def logits_of(call: Attention | AttentionGrad, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The `[G, tiles, rows, TILE]` logits of base 2, and with a soft cap their tanh."""
    inner, outer = scales(call)
    scaled = ordered_product(q[:, None], k.mT) * inner
    if call.softcap is None:
        return scaled, scaled
    capped = _tanh(scaled)
    return capped * outer, capped


def weight(x: Tensor) -> Tensor:
    """2^x for x up to 0, without subnormals. NaN stays."""
    return torch.where(x >= _LEAST_EXPONENT, exp2_bounded(x), x.clamp(min=0))


def _tanh(x: Tensor) -> Tensor:
    size, square = x.abs(), x * x
    series = torch.zeros_like(x)
    for coefficient in _TANH_SERIES:
        series = (series + coefficient) * square
    decay = weight(size * f32(-2 * LOG2E))
    ratio = ((1 - decay) / (1 + decay)).copysign(x)
    return torch.where(size < _TANH_SERIES_BELOW, x + x * series, ratio)
