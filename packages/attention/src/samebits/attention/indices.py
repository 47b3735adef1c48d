"""Checks the values of a call's offsets, ranges, lengths and pages."""

import torch
from torch import Tensor

from samebits.attention.calls import Attention, count_key_rows
from samebits.attention.contract import MOST_TOKENS
from samebits.core.offsets import broken_rule, check_offset_values


def check_values(call: Attention) -> None:
    """A GPU's tensors are read only on request, as that waits. A CPU's offsets always are."""
    if call.packed and (call.validate or call.q.is_cpu):
        queries, keys = (call.query_starts, call.query_ends), (call.key_starts, call.key_ends)
        _check_packing("cu_seqlens", *queries, call.q.shape[1], call.validate)
        if call.key_ends is not call.query_ends:
            _check_packing("cu_seqlens_k", *keys, call.k.shape[1], call.validate)
    if not call.validate:
        return
    if call.block_table is not None:
        _check_bounds("kv_lengths", None, call.key_ends, count_key_rows(call))
    elif not call.packed:  # the keys first, since the queries' range may be made from theirs
        _check_bounds("key_range", call.key_starts, call.key_ends, count_key_rows(call))
        _check_bounds("query_range", call.query_starts, call.query_ends, call.q.shape[1])
    _check_bounds("dropped_keys", None, call.dropped_keys, MOST_TOKENS)
    _check_pages(call)


def _check_packing(
    name: str, starts: Tensor | None, ends: Tensor | None, tokens: int, validate: bool
) -> None:
    """Without `validate`, the first and last offsets may lie outside: backends clamp them."""
    if starts is None or ends is None or not (later := ends.tolist()):
        return
    first, last = starts.tolist()[0], later[-1]
    clamped = [min(max(first, 0), tokens), *later[:-1], min(max(last, 0), tokens)]
    if validate or broken_rule(clamped, tokens):
        check_offset_values(name, [first, *later], tokens)


def _check_bounds(name: str, starts: Tensor | None, ends: Tensor | None, rows: int) -> None:
    if ends is None:
        return
    low = torch.zeros_like(ends) if starts is None else starts
    for at in ((low < 0) | (ends < low) | (ends > rows)).nonzero()[:1, 0].tolist():
        rule = "be" if starts is None else "ascend, and be"
        got = int(ends[at]) if starts is None else f"{int(low[at])} to {int(ends[at])}"
        raise ValueError(f"{name} must {rule} between 0 and {rows}, got {got} for sequence {at}")


def _check_pages(call: Attention) -> None:
    """Only those that a query sees."""
    table, keys, (pool, page_size, *_) = call.block_table, call.key_ends, call.k.shape
    if table is None or keys is None:
        return
    queries = torch.full_like(keys, call.q.shape[1])
    if call.query_starts is not None and call.query_ends is not None:
        queries = call.query_ends - call.query_starts
    page_starts = torch.arange(table.shape[1], device=table.device) * page_size
    seen = (page_starts < keys[:, None]) & (queries > 0)[:, None]
    if call.window is not None:
        seen &= page_starts + page_size > (keys - queries - call.window + 1)[:, None]
    for sequence, at in (seen & ((table < 0) | (table >= pool))).nonzero()[:1].tolist():
        raise ValueError(
            f"block_table must hold page numbers below the pool's {pool}, "
            f"got {int(table[sequence, at])} at [{sequence}, {at}]"
        )
