"""Argument checks whose errors name the argument, what came and what is accepted."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from samebits.core.errors import ArgumentTypeError, DTensorError

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
INDICES = (torch.int32, torch.int64)

_PLAIN = (Tensor, torch.nn.Parameter)
_ON_A_SHARD = "to work on this rank's shard alone"


def check_tensor(
    name: str, value: Any, dtypes: Collection[torch.dtype], device: torch.device | None = None
) -> None:
    """`device` is that of the call's first tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {_either(dtypes)}, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the other inputs, got {value.device}")


def check_plain_tensor(
    name: str,
    value: Any,
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
    when_local: str = _ON_A_SHARD,
) -> None:
    """`check_tensor`, and `refuse_dtensor`. A good tensor costs no further call."""
    if (
        type(value) not in _PLAIN
        or value.dtype not in dtypes
        or value.layout is not torch.strided
        or value.is_nested
        or (device is not None and value.device != device)
    ):
        check_tensor(name, value, dtypes, device)
        refuse_dtensor(name, value, when_local)


def refuse_dtensor(name: str, value: Tensor, when_local: str = _ON_A_SHARD) -> None:
    """`when_local` ends the error's advice: it says when the caller may pass the local shard."""
    # Told by an attribute, since importing DTensor takes long and some builds of torch lack it.
    if hasattr(value, "device_mesh"):
        raise DTensorError(
            f"{name} must be a plain tensor, got a DTensor: pass its full_tensor(), "
            f"or its to_local() {when_local}"
        )


def check_mutable(name: str, value: Tensor) -> None:
    """For an input that the call writes. A lazily negated view would be written in a copy."""
    if value.requires_grad:
        raise ValueError(f"{name} is written in place, so it can't require a gradient")
    if not torch.compiler.is_compiling() and value.is_neg():
        raise ValueError(f"{name} is written in place, so it can't be a lazily negated view")


def check_shape(name: str, value: Tensor, shape: tuple[int, ...], note: str = "") -> None:
    """`note` follows the expected shape in the error."""
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}{note}, got {list(value.shape)}")


def check_same_shape(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.shape != other.shape:
        raise ValueError(
            f"{name} must have the shape of {other_name}, {list(other.shape)}, "
            f"got {list(value.shape)}"
        )


def check_same_dtype(
    name: str, value: Tensor, other_name: str, other: Tensor, or_float32: bool = False
) -> None:
    if value.dtype is not other.dtype and not (or_float32 and value.dtype is torch.float32):
        wider = " or torch.float32," if or_float32 and other.dtype is not torch.float32 else ""
        raise TypeError(
            f"{name} must have the dtype of {other_name}, {other.dtype},{wider} got {value.dtype}"
        )


def check_dtype(name: str, value: Any, dtypes: tuple[torch.dtype | None, ...]) -> None:
    """For an option that names a dtype."""
    if value not in dtypes:
        raise ArgumentTypeError(f"{name} must be {_either(dtypes)}, got {value!r}")


def checked_out_dtype(out_dtype: Any, dtype: torch.dtype) -> torch.dtype:
    """A result has its input's `dtype`, or is left unrounded in float32."""
    if out_dtype is None:
        return dtype
    check_dtype("out_dtype", out_dtype, (None, torch.float32, dtype))
    return out_dtype


def check_flag(name: str, value: Any) -> bool:
    """Returns `value` as a bool. Text is refused, since "False" from a config would be true."""
    if type(value) is bool:
        return value
    if isinstance(value, str):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {_either(choices)}, got {value!r}")


def check_number(name: str, value: Any, low: float, high: float) -> float:
    """Returns `value` as a float. The bounds are included, and NaN is refused."""
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (Real, torch.SymFloat)):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        too_large = isinstance(value, int) and abs(value) >= 2**1023
        value = (-math.inf if value < 0 else math.inf) if too_large else float(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, got {value}")
    return value


def check_integer(name: str, value: Any, low: int, high: int) -> int:
    """Returns `value` as an int. The bounds are included."""
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        value = int(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    return value


def check_device(name: str, value: Any) -> torch.device:
    """Returns the device, with the current GPU's index if it had none. None is the default one."""
    if value is None:
        return torch.empty(0).device  # in a form that compilers trace
    if not isinstance(value, torch.device):
        try:
            value = torch.device(value)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{name} must name a torch device, got {value!r}") from error
    if value.index is None and value.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return value


def _either(choices: Collection[Any]) -> str:
    *others, last = dict.fromkeys(repr(choice) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last
