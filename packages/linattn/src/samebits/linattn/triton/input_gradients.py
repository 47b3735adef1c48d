"""The backward of the fused options, and the sums over grouped heads and over partial results."""

import torch
import triton.language as tl
from torch import Tensor

from samebits.core.triton import Kernel
from samebits.linattn.triton.inputs import (
    Activation,
    activation_arguments,
    dense,
    inverse_norm,
    rate_and_argument,
    sigmoid,
    softplus,
    token_launch,
    token_tile,
)
from samebits.linattn.triton.plan import Plan, load_sequence
from samebits.linattn.triton.tiles import View


def norm_backward(x: Tensor, parts: Tensor, out: Tensor, normalize: bool) -> None:
    """`parts` has a head for each value head. Without groups it may be `out` itself."""
    group = parts.shape[2] // x.shape[2]
    if x.numel() and (normalize or group > 1):
        grid, arguments = token_launch(x)
        _norm_backward(grid, **arguments, parts=parts, group=group, out=out, NORMALIZE=normalize)


def activation_backward(
    x: Tensor,
    parts: Tensor,
    out: Tensor,
    activation: Activation,
    plan: Plan,
    grad_log_rate: Tensor | None = None,
    grad_bias: Tensor | None = None,
) -> None:
    """`parts` is like x, or for one value a head, `[B, T, HV, terms to add]`."""
    grid, arguments = token_launch(x)
    sums = None
    if grad_log_rate is not None or grad_bias is not None:
        tiles = grid[0] // arguments["heads"]
        sums = x.new_empty((tiles, *x.shape[2:], 2), dtype=torch.float32)
    if x.numel():
        _activation_backward(
            grid,
            **arguments,
            **activation_arguments(x, activation),
            sequences=plan.sequences,
            tail=len(plan.sequences) - 1,
            parts=parts,
            out=out,
            sums=sums,
            PARTS=1 if x.ndim == 4 else parts.shape[3],
        )
    if sums is not None:
        by_rate, by_bias = sums.sum(0).unbind(-1)
        if grad_log_rate is not None:
            grad_log_rate.copy_(by_rate.reshape(len(grad_log_rate), -1).sum(1))
        if grad_bias is not None:
            grad_bias.copy_(by_bias.reshape(grad_bias.shape))


@Kernel
def _norm_backward(
    x: View,
    count: tl.int64,
    tokens: tl.int64,
    heads: tl.int32,
    parts: tl.tensor,
    group: tl.int32,
    out: tl.tensor,
    NORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: as for `token_tile`. Sums a group's heads, then goes back through the norm."""
    tile, row, column, inside = token_tile(x, count, tokens, heads, WIDTH, ROWS, COLUMNS)
    grad = tl.zeros_like(tile)
    for member in range(group):
        part = tl.load(dense(parts, row * group + member, column, WIDTH), mask=inside, other=0.0)
        grad += part.to(tl.float32)
    if NORMALIZE:
        inverse = inverse_norm(tile)
        unit = tile * inverse
        grad = (grad - unit * tl.sum(grad * unit, 1)[:, None]) * inverse
    tl.store(dense(out, row, column, WIDTH), grad, mask=inside)


@Kernel
def _activation_backward(
    x: View,
    count: tl.int64,
    tokens: tl.int64,
    heads: tl.int32,
    log_rates: tl.tensor,
    biases: tl.tensor,
    bound: tl.float32,
    sequences: tl.tensor,
    tail: tl.int64,
    parts: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    KIND: tl.constexpr,
    PER_RATE: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: as for `token_tile`. `sums` gets its part of the gradients of A_log and dt_bias."""
    count -= load_sequence(sequences, tail).length  # the padding's parts were never written
    tile, row, column, inside = token_tile(x, count, tokens, heads, WIDTH, ROWS, COLUMNS)
    grad = tl.zeros_like(tile)
    for part in tl.static_range(PARTS):
        grad += tl.load(dense(parts, row, column * PARTS + part, WIDTH * PARTS), inside, other=0.0)
    if KIND != "log":
        rate, a = rate_and_argument(tile, log_rates, biases, heads, column, WIDTH, PER_RATE)
        if KIND == "softplus":
            rate_terms = tl.where(grad != 0, grad * -rate * softplus(a), 0.0)  # a may be infinite
            grad *= -rate * sigmoid(a)
        else:
            grad *= bound * rate * sigmoid(rate * a) * sigmoid(-rate * a)
            rate_terms = tl.where(grad != 0, grad * a, 0.0)
        if sums is not None:
            place = sums + (tl.program_id(0).to(tl.int64) * WIDTH + column) * 2
            tl.store(place, tl.sum(rate_terms, 0)[None, :], mask=column < WIDTH)
            tl.store(place + 1, tl.sum(grad, 0)[None, :], mask=column < WIDTH)
    tl.store(dense(out, row, column, WIDTH), grad, mask=inside)
