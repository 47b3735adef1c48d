"""Finds the module where a model's results begin to depend on how it is run."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from samebits.core.arguments import FLOATS, INTEGERS, check_integer, check_same_shape, check_tensor
from samebits.core.patching import modules_of
from samebits.logprob import selected_logprob
from samebits.models.recording import Checksums, Recorder

if TYPE_CHECKING:
    from samebits.core.testing import Drift


@dataclass(frozen=True)
class Comparison:
    """One way of running a model, against a single pass over the whole batch.

    Attributes:
        drift: how much the log-probs of the next tokens differ.
        module: the name of the first module that got the same inputs both ways and returned
            different outputs, or None if there is no such module.
    """

    drift: "Drift"
    module: str | None


@dataclass(frozen=True)
class DriftReport:
    """What `find_drift` found. Print it for a summary.

    It compares two ways of running the model with a training pass over the whole batch. Each
    comparison has its own `drift` and `module`.

    Attributes:
        decode: the comparison with generation: a prefill, then a token at a time with a cache.
        alone: the comparison with each row run by itself, without its padding.
    """

    decode: Comparison
    alone: Comparison

    @property
    def module(self) -> str | None:
        """The name of the first module that drifts, or None if none does."""
        return self.decode.module or self.alone.module

    @property
    def drift(self) -> "Drift":
        """How much the log-probs differ, in the comparison where more of them do."""
        return max(self.decode.drift, self.alone.drift, key=lambda drift: drift.differing)

    @property
    def is_exact(self) -> bool:
        """Whether every log-prob and every module's output kept its bits in both comparisons."""
        return self.module is None and self.drift.differing == 0

    def __str__(self) -> str:
        lines = []
        for name, each in (("Decode", self.decode), ("Each row alone", self.alone)):
            source = "No module drifts" if each.module is None else f"It starts in {each.module}"
            lines.append(f"{name}, against one pass: {each.drift}. {source}.")
        return "\n".join(lines)


class _Piece(NamedTuple):
    """One call of the model, and where its tokens lie in the batch."""

    place: tuple[Any, Any]
    logprobs: Tensor
    checksums: Checksums


@torch.no_grad()
def find_drift(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    decoded_tokens: int = 32,
) -> DriftReport:
    """Measures how a language model's log-probs change with the way it is run, and finds where.

    It runs the batch in one pass, as training does. It compares that with decoding the same tokens,
    and with running each row alone. The one pass gets no `position_ids`, as in TRL, and decode gets
    those of `generate`. The model runs in evaluation mode, under the caller's autocast.

    Args:
        model: a causal language model from transformers, patched or not.
        input_ids: `[B, T]`, with T at least 2.
        attention_mask: `[B, T]`, with 0 for padding.
        decoded_tokens: how many of the last columns are decoded. The others are prefilled.

    Returns:
        A report of how much the log-probs differ, and of the module in which that starts.
    """
    real = _checked_mask(input_ids, attention_mask, decoded_tokens)
    modes = {module: module.training for _, module in modules_of(model)}
    try:
        runs = _Runs(model.eval(), input_ids, real)
        whole = runs.one_pass()
        decode, alone = runs.decode(decoded_tokens), runs.alone()
        return DriftReport(runs.compare(whole, decode), runs.compare(whole, alone))
    finally:
        for module, training in modes.items():
            module.training = training


def _checked_mask(input_ids: Tensor, mask: Tensor | None, decoded_tokens: int) -> Tensor:
    check_tensor("input_ids", input_ids, INTEGERS)
    shape = list(input_ids.shape)
    if len(shape) != 2:
        raise ValueError(f"input_ids must be [B, T], got {shape}")
    if mask is not None:
        check_tensor("attention_mask", mask, (torch.bool, *INTEGERS, *FLOATS, torch.float64))
        check_same_shape("attention_mask", mask, "input_ids", input_ids)
    check_integer("decoded_tokens", decoded_tokens, 1, sys.maxsize)
    real = torch.ones_like(input_ids).bool() if mask is None else mask.to(input_ids.device) != 0
    if not (real[:, 1:] & real[:, :-1]).any():
        raise ValueError("input_ids must have two real tokens in a row, to give a log-prob")
    return real


class _Runs:
    def __init__(self, model: nn.Module, ids: Tensor, real: Tensor) -> None:
        self.model, self.ids, self.real = model, ids, real
        first = {"input_ids": ids[:1, :1], "position_ids": torch.zeros_like(ids[:1, :1])}
        self.recorder = Recorder(model, partial(model, **first, use_cache=False))

    def one_pass(self) -> _Piece:
        everything = slice(None), slice(None)
        return self._call(everything, attention_mask=self.real.long(), use_cache=False)[0]

    def decode(self, count: int) -> Iterator[_Piece]:
        length, carried = self.ids.shape[1], dict[str, Any]()
        positions = (self.real.cumsum(1) - 1) * self.real
        ends = range(max(length - count, 1), length + 1)
        for start, end in zip((0, *ends), ends, strict=False):
            piece, output = self._call(
                (slice(None), slice(start, end)),
                attention_mask=self.real[:, :end].long(),
                position_ids=positions[:, start:end],
                use_cache=True,
                **carried,
            )
            carried = {x: y for x, y in output.items() if x in ("cache", "past_key_values")}
            if not carried:
                raise ValueError("model must return a cache when it is called with use_cache=True")
            yield piece

    def alone(self) -> Iterator[_Piece]:
        for row, real in enumerate(self.real.cpu()):
            if real.any():
                yield self._call((slice(row, row + 1), real), use_cache=False)[0]

    def _call(self, place: tuple[Any, Any], **arguments: Any) -> tuple[_Piece, Any]:
        ids = self.ids[place]
        run = partial(self.model, input_ids=ids, return_dict=True, **arguments)
        output, checksums = self.recorder.record(run, *ids.shape)
        targets = self.ids.roll(-1, 1)[place].to(output.logits.device)
        return _Piece(place, selected_logprob(output.logits, targets).cpu(), checksums), output

    def compare(self, whole: _Piece, pieces: Iterator[_Piece]) -> Comparison:
        from samebits.core.testing import drift_report  # importing a package loads no test code

        real, logprobs, differing = self.real.cpu(), whole.logprobs.clone(), set()
        for place, values, checksums in pieces:
            logprobs[place] = values
            for key in checksums.keys() & whole.checksums.keys():
                if ((checksums[key] != whole.checksums[key][place]) & real[place]).any():
                    differing.add(key)
        scored = real[:, :-1] & real[:, 1:]
        drift = drift_report(logprobs[:, :-1], whole.logprobs[:, :-1], mask=scored)
        given_otherwise = {key[:2] for key in differing if not key.is_output}
        sources = (x for x in whole.checksums if x in differing and x[:2] not in given_otherwise)
        first = next(sources, None)
        return Comparison(
            drift, None if first is None else first.module or type(self.model).__name__
        )
