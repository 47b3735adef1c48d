"""The steps that every backend shares. Backward takes the vocabulary in chunks.

A chunk's logit gradients are rounded to the inputs' type, and feed the products that give the
three gradients. No bit depends on the width of a chunk, since the hidden gradient's accumulators
carry on from one chunk to the next.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from samebits.core.cuda import multiprocessors
from samebits.logprob.calls import Score
from samebits.logprob.linear.calls import Grads, Head, HeadGrad, ProjectGrad, as_score
from samebits.logprob.message import STOP

WORKSPACE_BYTES = 2**29
TILE = 256  # chunks are whole tiles of every backend


class Multiply(Protocol):
    def __call__(self, a: Tensor, b: Tensor, out: Tensor, resume: bool = False) -> None:
        """`out = a @ b`, with k ascending in float32 accumulators that may resume from `out`.

        `b` is row-major. So is `a`, or its transpose, which a 16-bit `out` requires.
        """


class Chunk(NamedTuple):
    ids: slice
    grad: Tensor  # `[N, ids]`, padded to a multiple of 8 columns: with zeros, if products read them


def aligned(matrix: Tensor) -> Tensor:
    """The matrix, or a copy if its rows don't each start on a 16-byte boundary."""
    row_bytes = matrix.stride(0) * matrix.itemsize
    in_rows = matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]
    if in_rows and (matrix.data_ptr() | row_bytes) % 16 == 0:
        return matrix
    return matrix.new_empty(matrix.shape).copy_(matrix)


def score_to_merge(call: Head) -> Score:
    """A row that allows an id beyond the vocabulary gets a bad temperature, and so is NaN."""
    score = as_score(call)
    if call.allowed is None or call.messages is None:
        return score
    beyond = call.allowed.amax(1) >= call.messages[-1, :, STOP]
    temperatures = call.temperatures
    if temperatures is None:
        temperatures = torch.full_like(beyond, call.temperature, dtype=torch.float32)
    return score._replace(temperatures=temperatures.masked_fill(beyond, math.nan))


def project_backward(multiply: Multiply, call: ProjectGrad, out: Grads) -> None:
    def fill(chunk: Chunk) -> None:
        upstream = call.grad_logits[:, chunk.ids]
        torch.mul(upstream, call.logit_scale, out=chunk.grad[:, : upstream.shape[1]])
        chunk.grad[:, upstream.shape[1] :] = 0

    _gradients(multiply, fill, aligned(call.hidden), aligned(call.weight), out, scratch_bytes=0)


def score_backward(
    multiply: Multiply,
    fill: Callable[[HeadGrad, Chunk], None],
    call: HeadGrad,
    out: Grads,
    scratch_bytes: int,
) -> None:
    """`fill` writes a chunk's logit gradients, using `scratch_bytes` for each."""
    call = call._replace(hidden=aligned(call.hidden), weight=aligned(call.weight))
    hidden = call.hidden
    if call.needs_weight:  # a skipped row may hold NaN, which its zero gradient wouldn't cancel
        hidden = aligned(torch.where(call.state[:, 2, None] == 0, 0.0, hidden))
    weight = call.weight[: call.width]
    _gradients(multiply, lambda chunk: fill(call, chunk), hidden, weight, out, scratch_bytes)


def chunk_width(bytes_per_id: int, device_index: int) -> int:
    """Where the workspace allows, whole waves of tiles at the usual sizes."""
    most, wave = WORKSPACE_BYTES // bytes_per_id, multiprocessors(device_index) // 4 * TILE
    return most // wave * wave if 0 < wave <= most else max(most // TILE, 1) * TILE


def _gradients(
    multiply: Multiply,
    fill: Callable[[Chunk], None],
    hidden: Tensor,
    weight: Tensor,
    out: Grads,
    scratch_bytes: int,
) -> None:
    rows, width = len(hidden), len(weight) if len(hidden) else 0
    for grad in (out.weight, out.bias):
        if grad is not None:
            grad[width:] = 0
    if width == 0:
        if out.hidden is not None:
            out.hidden.zero_()
        return

    step = chunk_width(rows * (hidden.itemsize + scratch_bytes), hidden.get_device())
    workspace = hidden.new_empty((rows, min(step, width + -width % TILE)))
    for start in range(0, width, step):
        count = min(step, width - start)
        ids = slice(start, start + count)
        fill(Chunk(ids, workspace[:, : count + -count % 8]))
        grad = workspace[:, :count]
        if out.hidden is not None:
            multiply(grad, weight[ids], out.hidden, resume=start > 0)
        if out.weight is not None:
            multiply(grad.T, hidden, out.weight[ids])
        if out.bias is not None:
            sums = out.bias.new_empty((count, 8))
            multiply(grad.T, hidden.new_ones((rows, 8)), sums)
            out.bias[ids] = sums[:, 0]
