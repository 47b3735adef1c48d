"""The tensors that a StateCache lives in, each with one entry a slot."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.core.arguments import (
    check_choice,
    check_dtype,
    check_integer,
    check_mutable,
    check_plain_tensor,
    check_shape,
)
from samebits.core.layout import VECTOR_BYTES
from samebits.linattn.calls import CACHE_FIELDS, Attend, state_dtype
from samebits.linattn.checks import DTYPES
from samebits.linattn.contract import CHUNK, RULES

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]  # one slot's shape and dtype, by pool


class Form(NamedTuple):
    """What all of a cache's calls have in common."""

    rule: str
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype


def checked_form(form: Form) -> Form:
    check_choice("rule", form.rule, RULES)
    check_dtype("dtype", form.dtype, DTYPES)
    key_heads, value_heads, key_dim, value_dim = (
        check_integer(name, getattr(form, name), 1, 2**15) for name in Form._fields[1:5]
    )
    if value_heads % key_heads:
        raise ValueError(
            f"value_heads must be a multiple of key_heads, {key_heads}, got {value_heads}"
        )
    return Form(form.rule, key_heads, value_heads, key_dim, value_dim, form.dtype)


def call_without_tokens(form: Form, sequences: int, device: torch.device) -> Attend:
    """A call of this form that only asks for the final states."""

    def rows(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty((sequences, 0, *shape), dtype=dtype, device=device)

    k = rows(form.key_heads, form.key_dim, dtype=form.dtype)
    v = rows(form.value_heads, form.value_dim, dtype=form.dtype)
    per_head, per_key = rows(form.value_heads), rows(form.value_heads, form.key_dim)
    g = per_head if form.rule == "gdn" else per_key
    b, w = (per_key, v.float()) if form.rule == "gdn2" else (per_head, None)
    unfused = (1.0, False, "log", 0.0, 0.0)
    return Attend(k, k, v, g, b, w, None, None, None, *unfused, None, True, 0, False, False)


def pool_layout(form: Form, backend: str) -> Layout:
    """In the order of `CACHE_FIELDS`. Stored caches depend on it: see stored.py."""
    layout: Layout = {
        "states": ((form.value_heads, form.value_dim, form.key_dim), state_dtype(form.dtype)),
        "lengths": ((), torch.int64),
    }
    if backend == "reference":
        return layout
    _, k, v, g, b, w, *_ = call_without_tokens(form, 0, torch.device("cpu"))
    if backend == "cuda" and w is not None:
        b, w = b.half(), None  # v is held multiplied by w
    for name, rows in zip(CACHE_FIELDS[2:], (k, v, g, b, w), strict=True):
        if rows is not None:
            layout[name] = (CHUNK, *rows.shape[2:]), rows.dtype
    return layout


def buffer_layout(form: Form, backend: str) -> Layout:
    """Pads a length to 16 bytes, so that buffers packed one after another stay aligned."""
    return pool_layout(form, backend) | {"lengths": ((2,), torch.int64)}


def check_pools(
    name: str, pools: Any, layout: Layout, slots: int, device: torch.device | None = None
) -> None:
    if not isinstance(pools, Mapping):
        raise TypeError(f"{name} must map names to tensors, got {type(pools).__name__}")
    if pools.keys() != layout.keys():
        raise ValueError(f"{name} must have the tensors {list(layout)}, got {list(pools)}")
    for key, (shape, dtype) in layout.items():
        check_plain_tensor(f"{name}[{key!r}]", pools[key], (dtype,), device)
        check_shape(f"{name}[{key!r}]", pools[key], (slots, *shape))


def pools_in(buffers: Any, layout: Layout, slots: int, device: torch.device) -> dict[str, Tensor]:
    """Checks the caller's buffers against `buffer_layout`, and returns views of them."""
    check_pools("buffers", buffers, layout, slots, device)
    for name, buffer in buffers.items():
        check_mutable(f"buffers[{name!r}]", buffer.detach())
        if not buffer[0].is_contiguous():
            raise ValueError(
                f"buffers[{name!r}] must be contiguous within a slot, got strides {buffer.stride()}"
            )
        step = 0 if buffer.is_contiguous() else buffer.stride(0) * buffer.itemsize
        if (buffer.data_ptr() | step) % VECTOR_BYTES:
            raise ValueError(
                f"buffers[{name!r}] must start each slot on a multiple of {VECTOR_BYTES} bytes, "
                f"got address {buffer.data_ptr():#x} and {buffer.stride(0) * buffer.itemsize} "
                "bytes between slots"
            )
    if device.type != "meta":  # which has no addresses
        _check_disjoint(buffers, slots)
    return {name: buffers[name] for name in layout} | {"lengths": buffers["lengths"][:, 0]}


def _check_disjoint(buffers: Mapping[str, Tensor], slots: int) -> None:
    """Compares slots, and not whole buffers, since those may be interleaved in pages."""
    numbers = torch.arange(slots, device="cpu")
    firsts = [x.data_ptr() + numbers * (x.stride(0) * x.itemsize) for x in buffers.values()]
    ends = [first + x[0].nbytes for first, x in zip(firsts, buffers.values(), strict=True)]
    starts, order = torch.cat(firsts).sort(stable=True)
    for at in (torch.cat(ends)[order][:-1] > starts[1:]).nonzero()[:1, 0].tolist():
        one, other = (
            f"slot {place % slots} of {list(buffers)[place // slots]!r}"
            for place in order[at : at + 2].tolist()
        )
        raise ValueError(f"buffers must not overlap, but {one} and {other} share memory")


def writable(pool: Tensor) -> Tensor:
    """The same memory as an ordinary tensor. An inference tensor is read-only outside that mode."""
    if not (pool.is_inference() or pool.requires_grad):
        return pool
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=pool.dtype, device=pool.device)
        return alias.set_(pool.untyped_storage(), pool.storage_offset(), pool.shape, pool.stride())
