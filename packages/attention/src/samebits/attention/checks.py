"""Checks the attention functions' arguments, and brings them into the form that backends take."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.attention.calls import Attention, count_key_rows
from samebits.core.arguments import FLOATS, check_integer, check_number, check_tensor
from samebits.core.layout import contiguous

PAGE_MULTIPLE = 16
INDICES = (torch.int32, torch.int64)

_MOST_TOKENS = 2**30  # so that kernels can add two positions in 32 bits
_SCALES = (2.0**-60, 2.0**60)

Bounds = tuple[Tensor | None, Tensor | None]  # starts and ends


class Options(NamedTuple):
    causal: Any
    scale: Any
    window: Any
    sinks: Any
    softcap: Any
    validate: Any


def checked_attention(
    q: Any,
    k: Any,
    v: Any,
    options: Options,
    cu_seqlens: Any,
    cu_seqlens_k: Any,
    key_range: Any,
    query_range: Any,
    dropped_keys: Any,
) -> Attention:
    _check_operands(q, k, v, "k", "v")
    packed = cu_seqlens is not None
    if not (q.ndim == 3 or (q.ndim == 4 and q.shape[0] == 1) if packed else q.ndim == 4):
        shapes = "[T, H, D] or [1, T, H, D] with" if packed else "[B, T, H, D], or [T, H, D] with"
        raise ValueError(f"q must be {shapes} cu_seqlens, got {list(q.shape)}")
    if k.ndim != q.ndim or k.shape[:-3] != q.shape[:-3]:
        batch = f"{q.shape[0]}, " if q.ndim == 4 else ""
        raise ValueError(f"k must be [{batch}L, G, {q.shape[-1]}], got {list(k.shape)}")
    _check_heads(q, k, "k")
    if q.ndim == 3:
        q, k, v = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)

    if packed:
        if key_range is not None or query_range is not None:
            raise ValueError("key_range and query_range are for a padded batch, not cu_seqlens")
        queries, keys = _packed_bounds(q, k, cu_seqlens, cu_seqlens_k)
    elif cu_seqlens_k is not None:
        raise ValueError("cu_seqlens_k needs cu_seqlens, the offsets of the queries")
    else:
        queries, keys = _padded_bounds(q, k, key_range, query_range, options)
    if dropped_keys is not None:
        count = cu_seqlens.shape[0] - 1 if packed else q.shape[0]
        _check_index_shape("dropped_keys", dropped_keys, (count,), q)
    return _call(q, k, v, queries, keys, dropped_keys, None, packed, options)


def checked_paged_attention(
    q: Any, k: Any, v: Any, options: Options, block_table: Any, kv_lengths: Any, cu_seqlens: Any
) -> Attention:
    _check_operands(q, k, v, "key_pages", "value_pages")
    packed = cu_seqlens is not None
    if not (q.ndim == 3 or (q.ndim == 4 and not packed)):
        shapes = "[T, H, D] with cu_seqlens" if packed else "[S, H, D] or [S, T, H, D]"
        raise ValueError(f"q must be {shapes}, got {list(q.shape)}")
    if k.ndim != 4 or k.shape[1] == 0 or k.shape[1] % PAGE_MULTIPLE:
        raise ValueError(
            f"key_pages must be [P, page_size, G, D] with a page size that is a multiple of "
            f"{PAGE_MULTIPLE}, got {list(k.shape)}; transpose a pool that has its heads first"
        )
    _check_heads(q, k, "key_pages")
    queries = _offsets("cu_seqlens", cu_seqlens, q) if packed else (None, None)
    count = cu_seqlens.shape[0] - 1 if packed else q.shape[0]
    check_operand("block_table", block_table, INDICES, q.device)
    if block_table.ndim != 2 or block_table.shape[0] != count:
        raise ValueError(
            f"block_table must be [{count}, pages], with a row for each sequence, "
            f"got {list(block_table.shape)}"
        )
    _check_index_shape("kv_lengths", kv_lengths, (count,), q)
    if q.ndim == 3:
        q = q.unsqueeze(0 if packed else 1)
    table = with_unit_stride(block_table)
    return _call(q, k, v, queries, (None, kv_lengths), None, table, packed, options)


def check_operand(
    name: str, x: Any, dtypes: Collection[torch.dtype], device: torch.device | None = None
) -> None:
    check_tensor(name, x, dtypes, device)
    if hasattr(x, "device_mesh"):  # importing DTensor takes long, and some builds lack it
        raise TypeError(f"{name} must be a plain tensor, got a DTensor: pass its to_local()")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")


def with_unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def check_indices(call: Attention) -> None:
    """What `validate=True` adds."""
    if not call.validate:
        return
    paged = call.block_table is not None
    query_name = "cu_seqlens" if call.packed else "query_range"
    key_name = "kv_lengths" if paged else "cu_seqlens_k" if call.packed else "key_range"
    if call.packed:
        _check_bounds(query_name, call.query_starts, call.query_ends, call.q.shape[1])
    _check_bounds(key_name, call.key_starts, call.key_ends, count_key_rows(call))
    if not call.packed:  # after the keys' range, from which it may have been made
        _check_bounds(query_name, call.query_starts, call.query_ends, call.q.shape[1])
    _check_bounds("dropped_keys", None, call.dropped_keys, _MOST_TOKENS)
    _check_pages(call)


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


def _check_operands(q: Any, k: Any, v: Any, k_name: str, v_name: str) -> None:
    check_operand("q", q, FLOATS)
    for name, x in ((k_name, k), (v_name, v)):
        check_operand(name, x, FLOATS, q.device)
        if x.dtype is not q.dtype:
            raise TypeError(f"{name} must have q's dtype, {q.dtype}, got {x.dtype}")
    if v.shape != k.shape:
        raise ValueError(
            f"{v_name} must have the shape of {k_name}, {list(k.shape)}, got {list(v.shape)}"
        )


def _check_heads(q: Tensor, k: Tensor, k_name: str) -> None:
    (heads, head_size), kv_heads = q.shape[-2:], k.shape[-2]
    if k.shape[-1] != head_size:
        raise ValueError(f"{k_name} must have q's head size, {head_size}, got {k.shape[-1]}")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"{k_name} must have a number of heads that divides q's {heads}, got {kv_heads} in "
            f"{list(k.shape)}; tokens come before heads"
        )


def _packed_bounds(
    q: Tensor, k: Tensor, cu_seqlens: Any, cu_seqlens_k: Any
) -> tuple[Bounds, Bounds]:
    queries = _offsets("cu_seqlens", cu_seqlens, q)
    if cu_seqlens_k is not None:
        _check_index_shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens.shape, q)
        return queries, _offsets("cu_seqlens_k", cu_seqlens_k, q)
    if k.shape[1] != q.shape[1]:
        raise ValueError(
            f"cu_seqlens_k is needed, since q has {q.shape[1]} tokens and k has {k.shape[1]}"
        )
    return queries, queries


def _padded_bounds(
    q: Tensor, k: Tensor, key_range: Any, query_range: Any, options: Options
) -> tuple[Bounds, Bounds]:
    keys = _range("key_range", key_range, q)
    if query_range is None and key_range is not None and options.causal is True:
        if k.shape[1] == q.shape[1]:
            return keys, keys
        query_range = key_range - (k.shape[1] - q.shape[1])
        if options.validate is True:  # backends clamp anyway, and this would be a launch
            query_range = query_range.clamp(min=0)
    return _range("query_range", query_range, q), keys


def _offsets(name: str, offsets: Any, q: Tensor) -> Bounds:
    check_operand(name, offsets, INDICES, q.device)
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"{name} must be [S + 1]: where each sequence starts, and then where the last one "
            f"ends; got {list(offsets.shape)}"
        )
    return offsets[:-1], offsets[1:]


def _range(name: str, bounds: Any, q: Tensor) -> Bounds:
    if bounds is None:
        return None, None
    _check_index_shape(name, bounds, (q.shape[0], 2), q)
    return bounds[:, 0], bounds[:, 1]


def _check_index_shape(name: str, x: Any, shape: tuple[int, ...], q: Tensor) -> None:
    check_operand(name, x, INDICES, q.device)
    if x.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, got {list(x.shape)}")


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Bounds,
    keys: Bounds,
    dropped_keys: Tensor | None,
    block_table: Tensor | None,
    packed: bool,
    options: Options,
) -> Attention:
    causal, scale, window, sinks, softcap, validate = options
    check_flag("causal", causal)
    check_flag("validate", validate)
    if scale is None:  # `index` fixes the head size under a compiler, so that this is a constant
        scale = max(operator.index(q.shape[3]), 1) ** -0.5
    scale = check_number("scale", scale, *_SCALES)
    if softcap is not None:
        softcap = check_number("softcap", softcap, *_SCALES)
    if window is not None:
        window = min(check_integer("window", window, 1, 2**63 - 1), _MOST_TOKENS)
        if not causal:
            raise ValueError("window needs causal=True")
    if sinks is not None:
        check_operand("sinks", sinks, FLOATS, q.device)
        if sinks.dtype not in (q.dtype, torch.float32):
            raise TypeError(f"sinks must have q's dtype, {q.dtype}, or float32, got {sinks.dtype}")
        if sinks.shape != (q.shape[2],):
            raise ValueError(f"sinks must be [{q.shape[2]}], got {list(sinks.shape)}")
    tensors = (with_unit_stride(q), with_unit_stride(k), with_unit_stride(v), contiguous(sinks))
    indices = (*queries, *keys, dropped_keys, block_table)
    return Attention(*tensors, *indices, packed, causal, window, scale, softcap, validate)
