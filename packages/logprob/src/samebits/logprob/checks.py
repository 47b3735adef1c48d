"""Checks the public functions' arguments, and brings them into the form that backends take."""

from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    INTEGERS,
    check_flag,
    check_integer,
    check_number,
    check_plain_tensor,
    check_tensor,
)
from samebits.core.library import tracing
from samebits.core.numerics import f32
from samebits.core.outputs import check_out
from samebits.core.several_outputs import checked_out_fields, checked_out_tuple
from samebits.logprob import message
from samebits.logprob.calls import Score, result_shapes
from samebits.logprob.contract import MAX_SCALE, MAX_VOCABULARY, MIN_SCALE
from samebits.logprob.stats import TokenStats

WHOLE_ROWS = "if every rank holds whole rows"  # when a DTensor's local shard will do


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
    sharded: bool = False,
    vocab_offset: int | None = None,
) -> Score:
    """`logits` has passed `check_logits`, and `targets` comes from `checked_targets`."""
    width = logits.shape[-1]
    if vocab_offset is not None:
        if not sharded:
            raise ValueError(f"vocab_offset needs a group, got {vocab_offset!r} and group=None")
        vocab_offset = check_integer("vocab_offset", vocab_offset, 0, MAX_VOCABULARY - width)
    if vocab_size is None:
        vocab_size = 0 if sharded else width
    else:
        vocab_size = check_integer(
            "vocab_size", vocab_size, 1, MAX_VOCABULARY if sharded else width
        )
    temperatures = None
    if isinstance(temperature, Tensor):
        temperatures, temperature = _checked_temperatures(temperature, logits), 1.0
    if mask is not None:
        _check_beside("mask", mask, (torch.bool, *INTEGERS), logits)
        mask = per_row("mask", mask, logits).bool()
    return Score(
        logits,
        targets,
        mask,
        temperatures,
        check_number("temperature", temperature, MIN_SCALE, MAX_SCALE),
        None if softcap is None else check_number("softcap", softcap, MIN_SCALE, MAX_SCALE),
        vocab_size,
        check_integer("ignore_index", ignore_index, -(2**63), 2**63 - 1),
        with_stats,
        targets is None or logits.requires_grad or tracing(),
        check_flag("validate", validate),
        check_flag("inplace_backward", inplace_backward),
        vocab_offset,
    )


def check_logits(logits: Any, sharded: bool = False) -> None:
    """A shard may be empty."""
    check_tensor("logits", logits, FLOATS)
    if logits.ndim == 0 or not (0 if sharded else 1) <= logits.shape[-1] <= MAX_VOCABULARY:
        raise ValueError(
            f"logits must be [..., V] with V from 1 to {MAX_VOCABULARY}, got {list(logits.shape)}"
        )


def checked_targets(targets: Any, logits: Tensor) -> Tensor:
    _check_beside("targets", targets, INTEGERS, logits)
    *rows, _ = logits.shape
    shape = [*targets.shape]
    if shape != rows and shape[:-1] != rows:
        raise ValueError(
            f"targets must be {rows}, or that with K more for K tokens a row, to match "
            f"the input's rows; got {shape}"
        )
    return (targets if targets.itemsize >= 4 else targets.int()).contiguous()


def checked_out(out: Any, call: Score) -> tuple[Tensor, ...]:
    """The tensors of `out=`, which is a `TokenStats` where the call has statistics."""
    if out is None:
        return ()
    if call.with_stats:
        return checked_out_fields(out, TokenStats, _layouts(call), call.logits.device)
    check_out(out, result_shapes(call)[0], torch.float32, call.logits.device)
    return (out,)


def checked_out_pair(out: Any, call: Score) -> tuple[Tensor, ...]:
    """The tensors of an `out=` that takes the log-probs and the entropy."""
    if out is None:
        return ()
    return checked_out_tuple(out, _layouts(call)[:2], call.logits.device, first_alone=False)


def _layouts(call: Score) -> list[tuple[torch.Size, torch.dtype]]:
    return [(shape, torch.float32) for shape in result_shapes(call)]


def check_values(call: Score) -> None:
    """Reads tensors, so on a GPU it waits, and runs only on request."""
    if not (call.validate or call.logits.is_cpu):
        return
    rows, vocab_size = call.logits.shape[:-1], checked_vocabulary(call)
    live = call.logits.new_ones(rows, dtype=torch.bool) if call.mask is None else call.mask
    if call.targets is not None and call.targets.numel():
        targets = call.targets.reshape(*rows, -1).long()
        scored = (targets != call.ignore_index) & live[..., None]
        bad = targets[scored & ((targets < 0) | (targets >= vocab_size))]
        if bad.numel():
            raise ValueError(
                f"targets must be in [0, {vocab_size}) or ignore_index "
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


def checked_vocabulary(call: Score) -> int:
    """The number of ids. Shards must follow one another from 0, which their messages tell."""
    if call.messages is None or call.messages.numel() == 0:
        return call.vocab_size
    spans = call.messages[..., message.START : message.STOP + 1].reshape(len(call.messages), -1, 2)
    starts, stops = spans[:, 0].T.tolist()
    if starts != [0, *stops[:-1]] or call.vocab_size not in (0, stops[-1]):
        raise ValueError(
            f"shards must cover the ids from 0 to {call.vocab_size or 'the last'} in order, got "
            f"{[range(*span) for span in zip(starts, stops, strict=True)]}: check vocab_offset"
        )
    return stops[-1]


def _check_beside(name: str, value: Any, dtypes: tuple[torch.dtype, ...], logits: Tensor) -> None:
    """It may be a DTensor only if the logits are one."""
    check = check_tensor if hasattr(logits, "device_mesh") else check_plain_tensor
    check(name, value, dtypes, logits.device)


def _checked_temperatures(temperature: Tensor, logits: Tensor) -> Tensor:
    _check_beside("temperature", temperature, (*FLOATS, torch.float64), logits)
    if temperature.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature requires a gradient, and none is computed for it: detach it")
    return per_row("temperature", temperature, logits).float()


def per_row(name: str, values: Tensor, logits: Tensor) -> Tensor:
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
