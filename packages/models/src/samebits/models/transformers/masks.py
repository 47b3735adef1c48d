"""Describes a padded batch to our attention, where transformers would build a mask.

The description is an int32 tensor `[B, 1, 1, fields]`, since transformers passes a 4-D tensor on as
it is. If padding may lie between real tokens, the orders that move it to the end follow the fields.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits.models.refusal import can_read, refuse_if

_FIELDS = 6
# transformers composes a mask from functions, which are closures of these.
_JOINS = ("and_masks", "or_masks", "remap_positions_for_packed_sequence")
_EXPRESSED = ("causal_mask_function", "sliding_window_overlay", "packed_sequence_mask_function")
_IMAGE_BLOCKS = ("blockwise_overlay", "token_type_ids_mask_function")  # text leaves them empty


class UnsupportedAttentionError(ValueError):
    """The model asks for something that samebits' attention doesn't compute."""


class Layout(NamedTuple):
    query_range: Tensor
    key_range: Tensor
    dropped_keys: Tensor
    window: Tensor  # 0 for none
    query_order: Tensor | None
    key_order: Tensor | None

    def real_queries(self, length: int) -> Tensor:
        """`[B, T]`, false for padding."""
        if self.query_order is None:
            places = torch.arange(length, device=self.query_range.device)
        else:
            places = self.query_order.argsort(1)
        return (places >= self.query_range[:, :1]) & (places < self.query_range[:, 1:])

    def earlier_tokens(self) -> Tensor:
        """`[B, 1]`, the real tokens before the first query."""
        return self.dropped_keys[:, None] + self.key_range.diff() - self.query_range.diff()


def is_layout(mask: Any) -> bool:
    is_4d = isinstance(mask, Tensor) and mask.ndim == 4
    return is_4d and mask.dtype == torch.int32 and mask.shape[1:3] == (1, 1)


def read_layout(mask: Any, queries: int) -> Layout:
    if not is_layout(mask):
        raise UnsupportedAttentionError(
            "attention_mask must be [B, L], with 0 for padding: a patched model can't follow a "
            "4-D mask. Mark packed samples with position_ids"
        )
    row = mask[:, 0, 0]
    orders = None, None
    if row.shape[1] > _FIELDS:
        orders = row[:, _FIELDS : _FIELDS + queries], row[:, _FIELDS + queries :]
    return Layout(row[:, 0:2], row[:, 2:4], row[:, 4], row[:, 5], *orders)


def describe_batch(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None,
    device: torch.device,
    local_size: int | None = None,
    config: Any = None,
    **_: Any,
) -> Tensor | None:
    """None if there is no padding, and the keys are each sequence's whole past."""
    if not torch.compiler.is_compiling():  # the patch has seen what the model always adds
        _check_kind(mask_function)
    if q_length > 1 and mask_function.__name__ != "causal_mask_function":
        _check_causal(mask_function, batch_size, q_length, q_offset, device)
    if kv_offset and local_size is None and getattr(config, "layer_types", None) is None:
        raise ValueError(
            "the cache has dropped keys, as the config's sliding_window asks, but this model's "
            "attention has no window and would see them in training: set sliding_window to None"
        )
    is_whole = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_length
    if attention_mask is None and is_whole and kv_offset == 0:
        return None

    columns = torch.arange(kv_offset + kv_length, device=device)
    real = (columns < q_offset + q_length).expand(batch_size, -1)
    if attention_mask is not None:
        _check_length(attention_mask, q_offset + q_length)
        real = real & pad(attention_mask, (0, len(columns) - attention_mask.shape[1]))
    queries = real.index_select(1, columns[:q_length] + q_offset)
    keys, dropped = real[:, kv_offset:], real[:, :kv_offset].sum(1)
    query_count, key_count = queries.sum(1), keys.sum(1)

    orders: list[Tensor] = []
    if attention_mask is not None and _may_have_gaps(real):
        if local_size is not None and kv_offset > 0:
            lacks_keys = key_count - query_count < local_size - 1
            refuse_if(
                ((dropped > 0) & (query_count > 0) & lacks_keys).any(),
                "attention_mask has padding between real tokens, so the sliding cache has dropped "
                "keys that are still in the window: pass a DynamicCache(), made with no config",
            )
        orders = [(~x).to(torch.int8).argsort(dim=1, stable=True) for x in (queries, keys)]
        query_start = key_start = torch.zeros_like(dropped)
    else:
        query_start, key_start = (x.to(torch.int8).argmax(1) for x in (queries, keys))
    ranges = query_start, query_start + query_count, key_start, key_start + key_count
    fields = torch.stack([*ranges, dropped, torch.full_like(dropped, local_size or 0)], 1)
    return torch.cat([fields, *orders], 1).int()[:, None, None]


def _check_length(mask: Tensor, tokens: int | Tensor) -> None:
    """Tokens past a mask's end would count as padding, and attend to nothing."""
    if (not isinstance(tokens, Tensor) or can_read(tokens)) and mask.shape[1] < tokens:
        raise ValueError(
            f"attention_mask must cover the cached tokens and the new ones, {int(tokens)} in all, "
            f"got {mask.shape[1]} columns"
        )


def _may_have_gaps(real: Tensor) -> bool:
    """This waits for the GPU, once a forward, as transformers' own masks do."""
    if not can_read(real):
        return True
    starts = (real[:, 1:] > real[:, :-1]).sum(1) + real[:, 0]
    return bool((starts > 1).any())


def _check_kind(mask_function: Callable[..., Tensor]) -> None:
    for name in _terms(mask_function):
        if name not in (*_EXPRESSED, *_IMAGE_BLOCKS):
            raise UnsupportedAttentionError(f"its mask has a term, {name}, that we can't express")


def _terms(function: Any) -> Iterator[str]:
    name = function.__qualname__.partition(".")[0]
    if name not in _JOINS:
        yield name
        return
    for cell in function.__closure__:
        held = cell.cell_contents
        for each in filter(callable, held if isinstance(held, tuple) else [held]):
            yield from _terms(each)


def _check_causal(
    mask_function: Callable[..., Tensor],
    batch_size: int,
    q_length: int,
    q_offset: int | Tensor,
    device: torch.device,
) -> None:
    rows = torch.arange(batch_size, device=device)[:, None]
    queries = torch.arange(q_length - 1, device=device)[None] + q_offset
    refuse_if(
        mask_function(rows, rows * 0, queries, queries + 1).any(),
        "the mask lets a token see later ones, as those of an image may: a patched model's "
        "attention is causal",
    )
