"""Checks `sample`'s arguments, and brings them into the form that backends take."""

from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    INTEGERS,
    check_integer,
    check_number,
    check_plain_tensor,
)
from samebits.core.numerics import f32
from samebits.logprob.checks import per_row
from samebits.logprob.contract import MAX_SCALE, MIN_SCALE
from samebits.logprob.sampling.calls import Draw

_TEMPERATURES = f"0, or between {MIN_SCALE:g} and {MAX_SCALE:g}"


def integer_rows(name: str, value: Any, logits: Tensor) -> Tensor:
    check_plain_tensor(name, value, INTEGERS, logits.device)
    return per_row(name, value if value.itemsize >= 4 else value.int(), logits)


def integer_option(name: str, value: Any, logits: Tensor) -> tuple[Tensor | None, int]:
    if isinstance(value, Tensor):
        return integer_rows(name, value, logits), 0
    return None, check_integer(name, value, -(2**63), 2**63 - 1)


def float_option(name: str, value: Any, logits: Tensor, most: float) -> tuple[Tensor | None, float]:
    if isinstance(value, Tensor):
        check_plain_tensor(name, value, (*FLOATS, torch.float64), logits.device)
        return per_row(name, value.detach() if value.requires_grad else value, logits).float(), 1.0
    return None, check_number(name, value, 0.0, most)


def check_values(call: Draw) -> None:
    """Reads tensors, so on a GPU it waits, and does that only on request."""
    if 0 < call.temperature < MIN_SCALE:
        raise ValueError(f"temperature must be {_TEMPERATURES}, got {call.temperature}")
    if not (call.validate or call.logits.is_cpu):
        return
    for name, values, is_valid, accepted in (
        ("temperature", call.temperatures, is_temperature, _TEMPERATURES),
        ("top_p", call.top_ps, is_probability, "between 0 and 1"),
        ("min_p", call.min_ps, is_probability, "between 0 and 1"),
    ):
        if values is not None and (bad := values[~is_valid(values)]).numel():
            raise ValueError(f"{name} must be {accepted}, got {bad[0].item()}")


def is_temperature(values: Tensor) -> Tensor:
    return (values == 0) | ((values >= f32(MIN_SCALE)) & (values <= f32(MAX_SCALE)))


def is_probability(values: Tensor) -> Tensor:
    return (values >= 0) & (values <= 1)
