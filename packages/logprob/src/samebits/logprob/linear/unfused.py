"""The head as a projection into a bounded workspace, followed by logprob's own steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from samebits.logprob.calls import LogitsGrad, Message, ScoreGrad, Scores, shard_span
from samebits.logprob.linear import chunks
from samebits.logprob.linear.calls import (
    Grads,
    Head,
    HeadGrad,
    Logits,
    Project,
    ProjectGrad,
    as_score,
)
from samebits.logprob.message import LOCAL_IGNORE_INDEX, local_targets

_ROW_TILE = 128


@dataclass(frozen=True)
class Unfused:
    """A backend, from its two products and logprob's backend of the same name."""

    project: Callable[[Project, Logits], None]
    multiply: chunks.Multiply
    logprob: ModuleType

    def summarize(self, call: Head, out: Message) -> None:
        score = as_score(call)
        span = shard_span(score)
        call = call._replace(weight=chunks.aligned(call.weight))
        step = max(chunks.WORKSPACE_BYTES // (5 * max(span.width, 1)), 1)
        if step > _ROW_TILE:
            step -= step % _ROW_TILE
        for start in range(0, len(call.hidden), step):
            rows = slice(start, start + step)
            logits = self._logits(call, rows, slice(0, span.width))[:, : span.width]
            if call.allowed is not None:
                logits.masked_fill_(
                    _forbidden(call.allowed[rows] - span.start, span.width), -math.inf
                )
            some = score._replace(
                logits=logits,
                targets=call.targets[rows],
                mask=None if call.mask is None else call.mask[rows],
                temperatures=None if call.temperatures is None else call.temperatures[rows],
            )
            self.logprob.summarize(some, Message(out.message[rows]))
            del logits, some  # so that the next rows reuse the memory

    def merge(self, call: Head, out: Scores) -> None:
        self.logprob.merge(chunks.score_to_merge(call), out)

    def project_backward(self, call: ProjectGrad, out: Grads) -> None:
        chunks.project_backward(self.multiply, call, out)

    def score_backward(self, call: HeadGrad, out: Grads) -> None:
        chunks.score_backward(self.multiply, self._fill_gradient, call, out, scratch_bytes=5)

    def _fill_gradient(self, call: HeadGrad, chunk: chunks.Chunk) -> None:
        start, count = chunk.ids.start, chunk.ids.stop - chunk.ids.start
        logits = self._logits(call, slice(None), chunk.ids)
        forbidden = None if call.allowed is None else _forbidden(call.allowed - start, count)
        if forbidden is not None:
            logits[:, :count].masked_fill_(forbidden, -math.inf)
        chunk_call = ScoreGrad(
            logits,
            local_targets(call.targets, LOCAL_IGNORE_INDEX, start),
            call.state,
            call.grad_logprob,
            call.grad_entropy,
            call.grad_logsumexp,
            call.grad_sum_p_squared,
            call.softcap,
            count,
            LOCAL_IGNORE_INDEX,
            overwrite=False,
        )
        self.logprob.score_backward(chunk_call, LogitsGrad(chunk.grad))
        if forbidden is not None:  # a forbidden target's logit isn't the product's
            chunk.grad[:, :count].masked_fill_(forbidden, 0.0)

    def _logits(self, call: Head | HeadGrad, rows: slice, ids: slice) -> Tensor:
        """With columns of any value up to a multiple of 8, so that rows are aligned."""
        hidden, weight = call.hidden[rows], call.weight[ids]
        bias = None if call.bias is None else call.bias[ids]
        logits = hidden.new_empty(
            (len(hidden), len(weight) + -len(weight) % 8), dtype=torch.float32
        )
        self.project(
            Project(hidden, weight, bias, call.logit_scale), Logits(logits[:, : len(weight)])
        )
        return logits


def _forbidden(allowed: Tensor, width: int) -> Tensor:
    """`[N, width]`. Ids outside it land in a spare column."""
    forbidden = allowed.new_ones((len(allowed), width + 1), dtype=torch.bool)
    columns = torch.where((allowed >= 0) & (allowed < width), allowed, width)
    return forbidden.scatter_(1, columns, False)[:, :width]
