"""Compares and hashes tensors as bits. `torch.equal` takes -0 for +0, and fails on NaN."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same_bits(a: Any, b: Any, *, nan_payload: bool = False, label: str = "") -> None:
    """Raise an AssertionError that names the first element in which `a` and `b` differ.

    Args:
        a, b: tensors on any devices, NumPy arrays or numbers, or tuples, lists, mappings and
            dataclasses of them.
        nan_payload: compare the bits of NaNs too, as for copies. Otherwise any two NaNs agree.
        label: put before the message.
    """
    left, right = _numeric(a), _numeric(b)
    prefix = f"{label}: " if label else ""
    if left.keys() != right.keys():
        raise AssertionError(f"{prefix}different tensors: {list(left)} and {list(right)}")
    if not left:
        raise TypeError(f"{prefix}a and b hold no tensor to compare")
    for name in left:
        if difference := _difference(left[name], right[name], nan_payload):
            raise AssertionError(f"{prefix}{f'{name}: ' if name else ''}{difference}")


def fingerprint(value: Any) -> str:
    """Hashes the dtypes, shapes and bits of `value`, to compare results between runs or machines.

    Args:
        value: anything that `assert_same_bits` takes. The device doesn't count, and all NaNs agree.

    Returns:
        The SHA-256, in hexadecimal.
    """
    digest, tensors = hashlib.sha256(), _numeric(value)
    if not tensors:
        raise TypeError("value holds no tensor, array or number to hash")
    for tensor in tensors.values():
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(_bits(tensor, nan_payload=False).cpu().numpy().tobytes())
    return digest.hexdigest()


def named_tensors(value: Any, root: str = "") -> dict[str, Tensor]:
    """Every tensor in `value`, by its path."""
    return {path: leaf for path, leaf in _leaves(value, root) if isinstance(leaf, Tensor)}


def _numeric(value: Any) -> dict[str, Tensor]:
    return {
        path: leaf if isinstance(leaf, Tensor) else torch.from_numpy(np.array(leaf))
        for path, leaf in _leaves(value)
        if isinstance(leaf, Tensor | np.ndarray | np.number | int | float)
    }


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple | list):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if not isinstance(value, Mapping):
        yield path, value
        return
    for key, item in value.items():
        yield from _leaves(item, f"{path}.{key}" if path else str(key))


def _bits(tensor: Tensor, nan_payload: bool) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    bits = tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])
    if nan_payload or not tensor.is_floating_point():
        return bits
    return bits.masked_fill(tensor.isnan(), -1)


def _difference(a: Tensor, b: Tensor, nan_payload: bool) -> str | None:
    if a.dtype != b.dtype or a.shape != b.shape:
        return f"{a.dtype} {list(a.shape)} against {b.dtype} {list(b.shape)}"
    differs = _bits(a, nan_payload) != _bits(b, nan_payload).to(a.device)
    if a.is_complex():
        differs = differs.any(-1)
    if not differs.any():
        return None
    first = differs.flatten().byte().argmax().cpu()
    index = tuple(int(at) for at in torch.unravel_index(first, a.shape))
    return (
        f"{int(differs.sum())} of {a.numel()} elements differ; the first is {list(index)}: "
        f"{_shown(a[index])} against {_shown(b[index])}"
    )


def _shown(element: Tensor) -> str:
    raw = _bits(element, nan_payload=True).cpu().numpy().tobytes()
    return f"{element.item()!r} (0x{raw[::-1].hex()})"
