"""samebits' attention, as an entry of transformers' registries."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from samebits.attention import attention
from samebits.linattn.integrations.samples import KEYWORD
from samebits.models.precision import rounded
from samebits.models.refusal import refuse_if
from samebits.models.transformers.engine import ENGINE, Engine
from samebits.models.transformers.masks import (
    Layout,
    UnsupportedAttentionError,
    describe_batch,
    read_layout,
)

IMPLEMENTATION = "samebits"
# Keywords that a model hands down to its attention: the offsets of packed samples, and a list that
# collects the modules while the patch inspects the model.
OFFSETS, INSPECTED = "samebits_offsets", "samebits_inspected"
_UNUSED_TENSORS = ("position_ids", "cache_position")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """From `[B, heads, tokens, D]` to `[B, tokens, heads, D]`."""
    if dropout:
        raise UnsupportedAttentionError("it has dropout: set the config's attention_dropout to 0")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise UnsupportedAttentionError("it isn't causal")
    engine: Engine | None = keywords.get(ENGINE)
    layout = None
    if engine is None and attention_mask is not None:
        layout = read_layout(attention_mask, query.shape[2])
    if INSPECTED in keywords:
        _check_model(layout, sliding_window, keywords)
        keywords[INSPECTED].append(module)

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    key_size, value_size = q.shape[3], v.shape[3]
    if key_size != value_size:  # as in latent attention; channels of zeros change nothing
        size = 1 << (max(key_size, value_size) - 1).bit_length()
        q, k, v = (pad(x, (0, size - x.shape[3])) for x in (q, k, v))
    options: dict[str, Any] = {
        "scale": key_size**-0.5 if scaling is None else scaling,
        "window": sliding_window,
        "softcap": softcap,
        "sinks": None if s_aux is None else rounded(s_aux, v.dtype),
    }
    if engine is not None:
        result = engine.attention(module, q, k, v, options)
    elif (offsets := keywords.get(OFFSETS)) is not None:
        rows = (x.flatten(0, 1) for x in (q, k, v))
        result = attention(*rows, cu_seqlens=offsets.to(q.device), **options).view(q.shape)
    elif layout is None:
        if q.shape[1] > 1 and KEYWORD not in keywords:
            _refuse_packing(keywords.get("position_ids"))
        result = attention(q, k, v, **options)
    else:
        result = _attend_padded(q, k, v, layout, options)
    return result if key_size == value_size else result[..., :value_size], None


def _refuse_packing(positions: Tensor | None) -> None:
    """An unpatched model that was built from a patched one's config gets no offsets."""
    if positions is not None and positions.ndim == 2:
        refuse_if(
            (positions.diff() < 0).any(),
            "position_ids mark packed samples, but this model has only a patched model's config, "
            "and would let them see each other: patch it too",
        )


def _attend_padded(q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: Any) -> Tensor:
    query_order, key_order = layout.query_order, layout.key_order
    if query_order is not None and key_order is not None:
        q, k, v = _reordered(q, query_order), _reordered(k, key_order), _reordered(v, key_order)
    result = attention(
        q,
        k,
        v,
        query_range=layout.query_range,
        key_range=layout.key_range,
        dropped_keys=layout.dropped_keys,
        **options,
    )
    return result if query_order is None else _reordered(result, query_order.argsort(1))


def _reordered(x: Tensor, order: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device)[:, None], order]


def _check_model(layout: Layout | None, window: int | None, keywords: dict[str, Any]) -> None:
    """What holds for one call of a model holds for all, so a real call needn't ask."""
    if layout is None or int(layout.window[0]) != (window or 0):
        raise UnsupportedAttentionError("its mask isn't the one that its arguments describe")
    for name, value in keywords.items():
        if isinstance(value, Tensor) and name not in _UNUSED_TENSORS:
            raise UnsupportedAttentionError(f"it takes {name}, which ours doesn't")


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, describe_batch)
