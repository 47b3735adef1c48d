"""Checks the public functions' arguments, and brings them into the form that backends take."""

from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import FLOATS, INTEGERS, check_integer, check_number, check_tensor
from samebits.core.library import tracing
from samebits.core.numerics import f32
from samebits.logprob.calls import Score
from samebits.logprob.contract import MAX_SCALE, MAX_VOCABULARY, MIN_SCALE


def checked_call(
    logits: Tensor,
    targets: Tensor | None,
    *,
    temperature: float | Tensor,
    softcap: float | None,
    mask: Tensor | None,
    vocab_size: int | None,
    validate: bool,
    inplace_backward: bool,
    ignore_index: int = -100,
    with_stats: bool = False,
) -> Score:
    """`logits` has passed `check_logits`, and `targets` comes from `checked_targets`."""
    width = logits.shape[-1]
    temperatures = None
    if isinstance(temperature, Tensor):
        temperatures, temperature = _checked_temperatures(temperature, logits), 1.0
    if mask is not None:
        check_tensor("mask", mask, (torch.bool, *INTEGERS), logits.device)
        mask = _per_row("mask", mask, logits).bool()
    return Score(
        logits,
        targets,
        mask,
        temperatures,
        check_number("temperature", temperature, MIN_SCALE, MAX_SCALE),
        None if softcap is None else check_number("softcap", softcap, MIN_SCALE, MAX_SCALE),
        width if vocab_size is None else check_integer("vocab_size", vocab_size, 1, width),
        check_integer("ignore_index", ignore_index, -(2**63), 2**63 - 1),
        with_stats,
        targets is None or logits.requires_grad or tracing(),
        bool(validate),
        bool(inplace_backward),
    )


def check_logits(logits: Any) -> None:
    check_tensor("logits", logits, FLOATS)
    if logits.ndim == 0 or not 0 < logits.shape[-1] <= MAX_VOCABULARY:
        raise ValueError(
            f"logits must be [..., V] with V from 1 to {MAX_VOCABULARY}, got {list(logits.shape)}"
        )


def checked_targets(targets: Any, logits: Tensor) -> Tensor:
    check_tensor("targets", targets, INTEGERS, logits.device)
    *rows, _ = logits.shape
    shape = [*targets.shape]
    if shape != rows and shape[:-1] != rows:
        raise ValueError(
            f"targets must be {rows}, or that with K more for K tokens a row, to match "
            f"logits {list(logits.shape)}; got {shape}"
        )
    return (targets if targets.itemsize >= 4 else targets.int()).contiguous()


def check_values(call: Score) -> None:
    """Reads tensors, so on a GPU it waits, and runs only on request."""
    if not (call.validate or call.logits.is_cpu):
        return
    rows = call.logits.shape[:-1]
    live = call.logits.new_ones(rows, dtype=torch.bool) if call.mask is None else call.mask
    if call.targets is not None and call.targets.numel():
        targets = call.targets.reshape(*rows, -1).long()
        scored = (targets != call.ignore_index) & live[..., None]
        bad = targets[scored & ((targets < 0) | (targets >= call.vocab_size))]
        if bad.numel():
            raise ValueError(
                f"targets must be in [0, {call.vocab_size}) or ignore_index "
                f"({call.ignore_index}), got {bad[0].item()}"
            )
        live = scored.any(-1)
    if call.temperatures is not None:
        usable = (call.temperatures >= f32(MIN_SCALE)) & (call.temperatures <= f32(MAX_SCALE))
        bad = call.temperatures[live & ~usable]
        if bad.numel():
            raise ValueError(
                f"temperature must be between {MIN_SCALE:g} and {MAX_SCALE:g}, got {bad[0].item()}"
            )


def _checked_temperatures(temperature: Tensor, logits: Tensor) -> Tensor:
    check_tensor("temperature", temperature, (*FLOATS, torch.float64), logits.device)
    if temperature.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature requires a gradient, and none is computed for it: detach it")
    return _per_row("temperature", temperature, logits).float()


def _per_row(name: str, values: Tensor, logits: Tensor) -> Tensor:
    rows = logits.shape[:-1]
    # Unlike broadcasting, the ranks must match: [B] beside [B, T] would silently mean [1, T].
    fits = values.ndim == 0 or (
        values.ndim == len(rows)
        and all(have == 1 or have == want for have, want in zip(values.shape, rows, strict=True))
    )
    if not fits:
        raise ValueError(
            f"{name} must have one value a row, {list(rows)}, where any size may be 1; "
            f"got {list(values.shape)}"
        )
    return values.expand(rows).contiguous()
