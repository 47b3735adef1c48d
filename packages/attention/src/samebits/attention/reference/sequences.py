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

    def listed(indices: Tensor | None, missing: int) -> list[int]:
        return [missing] * count if indices is None else indices.tolist()

    def clamped(number: int, start: int, end: int, rows: int) -> tuple[int, int]:
        overlaps = (start < 0 and number > 0) or (end > rows and number < count - 1)
        return (0, 0) if call.packed and overlaps else (max(start, 0), min(end, rows))

    columns = zip(
        zip(listed(call.query_starts, 0), listed(call.query_ends, query_rows), strict=True),
        zip(listed(call.key_starts, 0), listed(call.key_ends, key_rows), strict=True),
        listed(call.dropped_keys if isinstance(call, Attention) else None, 0),
        strict=True,
    )
    sequences = []
    for number, (query_bounds, key_bounds, dropped) in enumerate(columns):
        query_start, query_end = clamped(number, *query_bounds, query_rows)
        key_start, key_end = clamped(number, *key_bounds, key_rows)
        queries, keys = query_end - query_start, key_end - key_start
        if call.causal:
            queries = min(queries, keys)
        if queries > 0 and keys > 0:
            rows = (query_end - queries, queries, key_start, keys, max(dropped, 0) % 2**31)
            sequences.append(Sequence(number, 0 if call.packed else number, *rows))
    return sequences
