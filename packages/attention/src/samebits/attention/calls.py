"""What every backend implements: `attention(call, out)` and `attention_backward(call, out)`.

`attention` serves `paged_attention` too, whose calls have a block table. Any size may be 0. q, k, v
and upstream have a last stride of 1, and otherwise the caller's strides and alignment, which must
change no bit. A backend writes every output element.

Sequence s has the query rows `query_starts[s]:query_ends[s]` and the key rows
`key_starts[s]:key_ends[s]`, of batch entry s, or of entry 0 if the call is packed. A missing start
is 0, and a missing end is the number of rows. Nothing checks them on a GPU, so a kernel clamps a
start to [0, rows] and an end to [start, rows]. A row in no sequence may hold anything, and its
result and gradients are zeros. Clamped, an inner packed offset outside [0, rows] would make
sequences overlap, so a backend may take both of its sequences as empty, and leave their rows alone.

A sequence's queries are its last tokens: of n queries and m keys, query i sits at key `m - n + i`.
A causal query sees the keys up to that one, or with a window the last `window` of those. A query
that sees no key gives zeros. What a query can't see has no effect on it, even if it is NaN. If any
channel of a head's result isn't finite, all of them are NaN. A zero result is +0.

Tiles and segments of keys count from position 0, and a sequence's first key has the position
`dropped_keys[s]`. So a sliding cache that has dropped old keys keeps the bits of training.

In a paged call, key j of sequence s is row `j % page_size` of page `block_table[s, j // page_size]`
and there are `count_key_rows` rows. A page number outside the pool gives NaN
to the queries that see a key of that page, and to no others.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Attention(NamedTuple):
    q: Tensor  # [B, T, H, D]; B is 1 if packed
    k: Tensor  # [B, L, G, D], or pages [P, page_size, G, D]. Head h reads head h // (H / G)
    v: Tensor  # k's shape, with its own strides
    sinks: Tensor | None  # [H], contiguous, in q's dtype or float32. Logits, which aren't scaled
    # Each of these five is [S], in int32 or int64, with any stride.
    query_starts: Tensor | None
    query_ends: Tensor | None
    key_starts: Tensor | None  # None if paged
    key_ends: Tensor | None
    dropped_keys: Tensor | None  # None if paged
    block_table: Tensor | None  # [S, pages], in int32 or int64, with a last stride of 1
    packed: bool  # then there are starts and ends, and the sequences follow each other with no gap
    causal: bool
    window: int | None  # above 0, and only if causal
    scale: float  # above 0
    softcap: float | None  # the logits are `softcap * tanh(scale * q.k / softcap)`
    validate: bool  # for the step's `check_values`, not for backends


class Attended(NamedTuple):
    result: Tensor  # [B, T, H, D], contiguous and 16-byte aligned
    # [B, H, T] in float32: log2 of the softmax's denominator, sink included, for backward.
    # It is +inf for a query that sees no key, or is in no sequence.
    lse: Tensor


class AttentionGrad(NamedTuple):
    upstream: Tensor  # like the result, with its own strides
    result: Tensor
    lse: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    query_starts: Tensor | None
    query_ends: Tensor | None
    key_starts: Tensor | None
    key_ends: Tensor | None
    packed: bool
    causal: bool
    window: int | None
    scale: float
    softcap: float | None


class Grads(NamedTuple):
    """All are contiguous."""

    grad_q: Tensor
    grad_k: Tensor
    grad_v: Tensor
    grad_sinks: Tensor | None  # float32, which autograd rounds to the sinks' dtype


def count_sequences(call: Attention | AttentionGrad) -> int:
    if call.packed and call.query_ends is not None:
        return call.query_ends.shape[0]
    return call.q.shape[0]


def count_key_rows(call: Attention | AttentionGrad) -> int:
    if isinstance(call, Attention) and call.block_table is not None:
        return call.k.shape[1] * call.block_table.shape[1]
    return call.k.shape[1]


def allocate_attended(call: Attention, *given: Tensor) -> Attended:
    batch, rows, heads, _ = call.q.shape
    return Attended(
        given[0] if given else call.q.new_empty(call.q.shape),
        call.q.new_empty((batch, heads, rows), dtype=torch.float32),
    )


def allocate_grads(call: AttentionGrad) -> Grads:
    sinks = call.sinks
    return Grads(
        call.q.new_empty(call.q.shape),
        call.k.new_empty(call.k.shape),
        call.v.new_empty(call.v.shape),
        None if sinks is None else sinks.new_empty(sinks.shape, dtype=torch.float32),
    )
