"""Reads a call's sequences on the host, clamped so that no bad offset leads out of bounds."""

from typing import NamedTuple

from torch import Tensor

from samebits.attention.calls import Attention, AttentionGrad, count_key_rows, count_sequences


class Sequence(NamedTuple):
    """As `Sequence` in csrc/cpu/attention.h."""

    number: int
    batch: int
    query_start: int
    queries: int
    key_start: int
    keys: int
    dropped_keys: int


def sequences_of(call: Attention | AttentionGrad) -> list[Sequence]:
    """Those with a query that sees a key. Queries before a causal sequence's first key are cut."""
    count, query_rows, key_rows = count_sequences(call), call.q.shape[1], count_key_rows(call)

    def listed(indices: Tensor | None, missing: int, most: int) -> list[int]:
        if indices is None:
            return [missing] * count
        return [min(max(index, 0), most) for index in indices.tolist()]

    columns = zip(
        listed(call.query_starts, 0, query_rows),
        listed(call.query_ends, query_rows, query_rows),
        listed(call.key_starts, 0, key_rows),
        listed(call.key_ends, key_rows, key_rows),
        listed(call.dropped_keys if isinstance(call, Attention) else None, 0, 2**31),
        strict=True,
    )
    sequences = []
    for number, (query_start, query_end, key_start, key_end, dropped) in enumerate(columns):
        queries, keys = query_end - query_start, key_end - key_start
        if call.causal:
            queries = min(queries, keys)
        if queries > 0 and keys > 0:
            rows = (query_end - queries, queries, key_start, keys)
            sequences.append(Sequence(number, 0 if call.packed else number, *rows, dropped))
    return sequences
