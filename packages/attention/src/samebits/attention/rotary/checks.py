"""Checks the arguments of `rope` and `write_kv`."""

from typing import Any

import torch

from samebits.attention.rotary.calls import Rotate, Write
from samebits.core.arguments import (
    FLOATS,
    INDICES,
    check_flag,
    check_mutable,
    check_plain_tensor,
    check_same_dtype,
    check_same_shape,
    check_shape,
)
from samebits.core.layout import overlaps_itself


def checked_rope(x: Any, cos: Any, sin: Any, interleaved: Any) -> Rotate:
    check_plain_tensor("x", x, FLOATS)
    check_plain_tensor("cos", cos, FLOATS, x.device)
    check_plain_tensor("sin", sin, FLOATS, x.device)
    check_same_dtype("sin", sin, "cos", cos)
    if x.ndim < 2:
        raise ValueError(f"x must be [..., H, D], got {list(x.shape)}")
    if cos.ndim == 0 or not 0 < 2 * cos.shape[-1] <= x.shape[-1]:
        raise ValueError(
            f"cos must have a column for each pair of channels, from 1 to {x.shape[-1] // 2}, "
            f"got {list(cos.shape)}; of a table that repeats its angles, pass each once"
        )
    pairs = zip(cos.shape[-2::-1], x.shape[-3::-1], strict=False)
    if cos.ndim >= x.ndim or any(size != tokens and size != 1 for size, tokens in pairs):
        raise ValueError(
            f"cos must broadcast to {[*x.shape[:-2], cos.shape[-1]]}, got {list(cos.shape)}; "
            "x has its tokens before its heads, and cos has no dimension for heads"
        )
    check_same_shape("sin", sin, "cos", cos)
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        raise ValueError("rope has no gradient for cos and sin, and one requires it: detach them")
    return Rotate(x, cos, sin, check_flag("interleaved", interleaved))


def checked_write(
    k: Any, v: Any, key_pages: Any, value_pages: Any, slots: Any, validate: Any
) -> Write:
    check_plain_tensor("k", k, FLOATS)
    check_plain_tensor("v", v, FLOATS, k.device)
    check_same_dtype("v", v, "k", k)
    check_plain_tensor("slots", slots, INDICES, k.device)
    if k.ndim < 2:
        raise ValueError(f"k must be [..., G, D], got {list(k.shape)}")
    check_same_shape("v", v, "k", k)
    check_shape("slots", slots, k.shape[:-2])
    _check_pool("key_pages", key_pages, k)
    _check_pool("value_pages", value_pages, k)
    check_same_shape("value_pages", value_pages, "key_pages", key_pages)
    k, v = (x.detach() if x.requires_grad else x for x in (k, v))
    return Write(k, v, key_pages, value_pages, slots.contiguous(), check_flag("validate", validate))


def _check_pool(name: str, pool: Any, k: Any) -> None:
    check_plain_tensor(name, pool, FLOATS, k.device)
    check_same_dtype(name, pool, "k", k)
    if pool.ndim != 4 or pool.shape[2:] != k.shape[-2:]:
        raise ValueError(
            f"{name} must be [P, page_size, {k.shape[-2]}, {k.shape[-1]}], got {list(pool.shape)}"
        )
    check_mutable(name, pool)


def check_write(call: Write) -> None:
    """What needs real strides or values, which a compiler lacks while it traces."""
    for name, pool in (("key_pages", call.key_pages), ("value_pages", call.value_pages)):
        if (pool.stride(3) != 1 and pool.shape[3] > 1 and pool.numel()) or overlaps_itself(pool):
            raise ValueError(
                f"{name} must have a last stride of 1, and not overlap itself; "
                f"got the strides {list(pool.stride())}"
            )
    if call.validate:
        count, slots = call.key_pages.shape[0] * call.key_pages.shape[1], call.slots.flatten()
        for at in ((slots < -1) | (slots >= count)).nonzero()[:1, 0].tolist():
            raise ValueError(
                f"slots must be -1, or from 0 to below the pool's {count}, "
                f"got {int(slots[at])} for token {at}"
            )
