"""The rules for `out=`, memory that the caller gives for a result."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.core import library
from samebits.core.arguments import check_tensor
from samebits.core.layout import VECTOR_BYTES, overlaps_itself, span_bytes


def check_out(
    out: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, name: str = "out"
) -> None:
    """Nothing is resized, broadcast or converted."""
    check_tensor(name, out, (dtype,), device)
    if hasattr(out, "device_mesh"):
        raise TypeError(f"{name} must be a plain tensor, got a DTensor")
    if out.shape != tuple(shape):
        raise ValueError(
            f"{name} must have the result's shape, {list(shape)}, got {list(out.shape)}"
        )


def check_writable(outs: Sequence[Tensor], inputs: Mapping[str, Any]) -> None:
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    if torch.is_grad_enabled():
        for name, x in (*tensors.items(), *(("out", out) for out in outs)):
            if x.requires_grad:
                raise ValueError(
                    f"a call with out= has no gradient, and {name} requires one: "
                    "leave out= away, or call under torch.no_grad()"
                )
    if not _have_addresses(outs, inputs):
        return
    for at, out in enumerate(outs):
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("out was made under inference_mode, and can be written only there")
        if overlaps_itself(out):
            raise ValueError(f"out overlaps itself: it has the strides {list(out.stride())}")
        for name, x in (*tensors.items(), *(("another out", other) for other in outs[:at])):
            if out.numel() and x.numel() and _spans_overlap(out, x):
                raise ValueError(f"out overlaps the memory that {name} spans")


def kernels_can_write(outs: Sequence[Tensor], inputs: Mapping[str, Any]) -> bool:
    """Else the results are made in new memory, and copied."""
    # Autograd refuses forward mode, and doesn't pass the caller's memory on.
    return (
        _have_addresses(outs, inputs)
        and not library.in_forward_mode()
        and all(
            out.is_contiguous() and not out.is_neg() and out.data_ptr() % VECTOR_BYTES == 0
            for out in outs
        )
    )


def _have_addresses(outs: Sequence[Tensor], inputs: Mapping[str, Any]) -> bool:
    tensors = [x for x in (*outs, *inputs.values()) if isinstance(x, Tensor)]
    return not library.tracing() and all(
        type(x) in library.PLAIN_TENSORS and not x.is_meta for x in tensors
    )


def _spans_overlap(a: Tensor, b: Tensor) -> bool:
    return -span_bytes(a) < a.data_ptr() - b.data_ptr() < span_bytes(b)
