"""Checks the attention functions' arguments, and brings them into the form that backends take."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.attention.calls import Attention
from samebits.attention.contract import MOST_TOKENS, PAGE_MULTIPLE
from samebits.core.arguments import (
    FLOATS,
    INDICES,
    check_flag,
    check_integer,
    check_number,
    check_plain_tensor,
    check_same_dtype,
    check_same_shape,
    check_shape,
)
from samebits.core.layout import contiguous
from samebits.core.offsets import check_offsets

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
    check_plain_tensor("block_table", block_table, INDICES, q.device)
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


def with_unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _check_operands(q: Any, k: Any, v: Any, k_name: str, v_name: str) -> None:
    check_plain_tensor("q", q, FLOATS)
    for name, x in ((k_name, k), (v_name, v)):
        check_plain_tensor(name, x, FLOATS, q.device)
        check_same_dtype(name, x, "q", q)
    check_same_shape(v_name, v, k_name, k)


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
    if query_range is None and key_range is not None and options.causal:
        if k.shape[1] == q.shape[1]:
            return keys, keys
        query_range = key_range - (k.shape[1] - q.shape[1])
        if options.validate:  # backends clamp anyway, and this would be a launch
            query_range = query_range.clamp(min=0)
    return _range("query_range", query_range, q), keys


def _offsets(name: str, offsets: Any, q: Tensor) -> Bounds:
    check_offsets(name, offsets, q.device)
    return offsets[:-1], offsets[1:]


def _range(name: str, bounds: Any, q: Tensor) -> Bounds:
    if bounds is None:
        return None, None
    _check_index_shape(name, bounds, (q.shape[0], 2), q)
    return bounds[:, 0], bounds[:, 1]


def _check_index_shape(name: str, x: Any, shape: tuple[int, ...], q: Tensor) -> None:
    check_plain_tensor(name, x, INDICES, q.device)
    check_shape(name, x, shape)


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
    if causal is None:  # frameworks pass it for their default, which isn't False
        raise TypeError("causal must be True or False, got None")
    causal, validate = check_flag("causal", causal), check_flag("validate", validate)
    if scale is None:  # `index` fixes the head size under a compiler, so that this is a constant
        scale = max(operator.index(q.shape[3]), 1) ** -0.5
    scale = check_number("scale", scale, *_SCALES)
    if softcap is not None:
        softcap = check_number("softcap", softcap, *_SCALES)
    if window is not None:
        window = min(check_integer("window", window, 1, 2**63 - 1), MOST_TOKENS)
        if not causal:
            raise ValueError("window needs causal=True")
    if sinks is not None:
        check_plain_tensor("sinks", sinks, FLOATS, q.device)
        check_same_dtype("sinks", sinks, "q", q, or_float32=True)
        check_shape("sinks", sinks, (q.shape[2],))
    tensors = (with_unit_stride(q), with_unit_stride(k), with_unit_stride(v), contiguous(sinks))
    indices = (*queries, *keys, dropped_keys, block_table)
    return Attention(*tensors, *indices, packed, causal, window, scale, softcap, validate)
