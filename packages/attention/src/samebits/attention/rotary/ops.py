"""The public functions `rope` and `write_kv`."""

from typing import Any

import torch
from torch import Tensor

from samebits.attention.rotary.calls import (
    Rotate,
    Rotated,
    allocate_rotated,
    allocate_written,
)
from samebits.attention.rotary.checks import check_write, checked_rope, checked_write
from samebits.attention.rotary.contract import ROPE
from samebits.core.fast_path import fast_path
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.core.outputs import check_out


@fast_path
def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Applies rotary position embeddings (RoPE) to queries or keys. The result is like x.

    Each pair `(a, b)` of channels becomes `(a * cos - b * sin, b * cos + a * sin)`, computed in
    float32. Only x gets a gradient.

    Args:
        x: `[..., H, D]`, in bfloat16, float16 or float32.
        cos: `[..., R / 2]` in any of those dtypes, which broadcasts to x's tokens. It turns the
            first R channels of every head, and the others are copied.
        sin: like cos.
        interleaved: whether pair i is the channels 2i and 2i + 1, rather than i and i + R / 2.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the result, which has x's shape and dtype. Such a call has no gradient.
    """
    call = checked_rope(x, cos, sin, interleaved)
    if out is None:
        return _ROPE(call, backend).result
    check_out(out, x.shape, x.dtype, x.device)
    return _ROPE(call, backend, (out,)).result


def write_kv(
    k: Tensor,
    v: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    slots: Tensor,
    *,
    validate: bool = False,
    backend: str | None = None,
) -> None:
    """Copies each token's keys and values into a paged cache. No gradient passes through it.

    Args:
        k: `[..., G, D]`, in bfloat16, float16 or float32.
        v: like k.
        key_pages: `[P, page_size, G, D]` in k's dtype, with a last stride of 1.
        value_pages: like key_pages, with its own strides.
        slots: `[...]` in int32 or int64, each `page * page_size + row`. A token whose slot is -1,
            or otherwise outside the pool, is skipped. No two tokens may share a slot.
        validate: raises on a slot outside the pool, other than -1. This waits for the GPU.
        backend: "cuda", "triton" or "reference". None takes the fastest.
    """
    _write_kv(k, v, key_pages, value_pages, slots, validate, backend)
    if not torch.compiler.is_compiling():  # so that a backward that saved a pool sees the change
        torch.autograd.graph.increment_version((key_pages, value_pages))


@fast_path
def _write_kv(
    k: Any, v: Any, key_pages: Any, value_pages: Any, slots: Any, validate: Any, backend: Any
) -> None:
    _WRITE_KV(checked_write(k, v, key_pages, value_pages, slots, validate), backend)


def _input_gradient(backward: Backward[Rotate, Rotated]) -> dict[str, Any]:
    call = backward.call
    return {"x": backward.run(Rotate(backward.grads.result, *call[1:])).result}


_GRADIENT = Gradient(Step("rope_backward", allocate_rotated), _input_gradient, ("cos", "sin"))
_ROPE = Op(ROPE, "rope", Step("rope", allocate_rotated), _GRADIENT)
_WRITE_KV = Op(
    ROPE, "write_kv", Step("write_kv", allocate_written, check_write, ("key_pages", "value_pages"))
)
