"""Backward: each program recomputes one tile of probabilities from its row's state."""

import triton
import triton.language as tl

from samebits.core.layout import as_rows
from samebits.core.numerics.triton import LN2, LOG2E, exp2_bounded, tree_sum
from samebits.core.triton import Kernel, RowsArgument, row_start, rows_argument, whole_vectors
from samebits.logprob import contract
from samebits.logprob.calls import LogitsGrad, ScoreGrad, targets_per_row
from samebits.logprob.triton.elements import (
    STATE_WIDTH,
    UNDERFLOW,
    load_capped,
    load_or,
    log_probability,
)

TILE = 4096
WARPS = 4

_GRADIENT_LANES = tl.constexpr(contract.GRADIENT_LANES)


def score_backward(call: ScoreGrad, out: LogitsGrad) -> None:
    if len(call.state) == 0:
        return
    logits, grad = as_rows(call.logits), as_rows(out.logits)
    aligned = logits.aligned and grad.aligned and call.vocab_size * call.logits.itemsize % 16 == 0
    upstream, dense_sums = call.grad_logprob, None
    dense = None
    if call.targets is None and upstream is not None:
        rows = as_rows(upstream)
        aligned &= rows.aligned
        dense, dense_sums = rows_argument(rows), call.state.new_empty(logits.rows)
        _sum_dense_rows(
            (logits.rows,),
            dense=dense,
            vocab_size=call.vocab_size,
            sums=dense_sums,
            ALIGNED=aligned,
            num_warps=8,
        )
    _write_gradient(
        (logits.rows * triton.cdiv(logits.width, TILE),),
        logits=rows_argument(logits),
        grad=rows_argument(grad),
        width=logits.width,
        vocab_size=call.vocab_size,
        cap=call.softcap or 0.0,
        state=call.state,
        targets=None if upstream is None else call.targets,
        per_row=targets_per_row(call),
        ignore_index=call.ignore_index,
        grad_logprob=upstream,
        dense=dense,
        dense_sums=dense_sums,
        grad_entropy=call.grad_entropy,
        grad_logsumexp=call.grad_logsumexp,
        grad_sum_p_squared=call.grad_sum_p_squared,
        CAPPED=call.softcap is not None,
        ALIGNED=aligned,
        TILE=TILE,
        num_warps=WARPS,
    )


@Kernel
def _sum_dense_rows(
    dense: RowsArgument, vocab_size: tl.int32, sums: tl.tensor, ALIGNED: tl.constexpr
) -> None:
    """Grid: rows. A program sums one row of log_softmax's upstream gradient."""
    row = tl.program_id(0).to(tl.int64)
    start, end = row_start(dense, row, ALIGNED), whole_vectors(vocab_size, dense.data, ALIGNED)
    lanes = tl.zeros((_GRADIENT_LANES,), tl.float32)
    for step in range(tl.cdiv(end, _GRADIENT_LANES)):
        column = step * _GRADIENT_LANES + tl.arange(0, _GRADIENT_LANES)
        lanes += tl.load(start + column, mask=column < end, other=0.0)
    tl.store(sums + row + tl.arange(0, 1), tree_sum(lanes[None, :]))


@Kernel
def _write_gradient(
    logits: RowsArgument,
    grad: RowsArgument,
    width: tl.int32,
    vocab_size: tl.int32,
    cap: tl.float32,
    state: tl.tensor,
    targets: tl.tensor,
    per_row: tl.int64,
    ignore_index: tl.int64,
    grad_logprob: tl.tensor,
    dense: RowsArgument,
    dense_sums: tl.tensor,
    grad_entropy: tl.tensor,
    grad_logsumexp: tl.tensor,
    grad_sum_p_squared: tl.tensor,
    CAPPED: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Grid: rows x tiles. A program writes one tile of the logits' gradient."""
    tiles = tl.cdiv(width, TILE)
    row, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    column = tile * TILE + tl.arange(0, TILE)
    state += row * STATE_WIDTH
    inverse_temperature = tl.load(state + 2)
    inside = (inverse_temperature != 0) & (column < whole_vectors(vocab_size, logits.data, ALIGNED))
    z = load_capped(row_start(logits, row, ALIGNED) + column, inside, cap, CAPPED)

    # The upstream gradient that lands on each column, and the row's sum of it.
    zero = tl.zeros((), tl.float32)
    direct, direct_sum = tl.zeros((TILE,), tl.float32), load_or(dense_sums, row, zero)
    if dense is not None:
        direct += tl.load(row_start(dense, row, ALIGNED) + column, mask=inside, other=0.0)
    if targets is not None:
        for k in range(row * per_row, (row + 1) * per_row):
            target = tl.load(targets + k).to(tl.int64)
            upstream = tl.where(target != ignore_index, tl.load(grad_logprob + k), 0.0)
            direct_sum += upstream
            if target // TILE == tile:
                direct += tl.where(column == target.to(tl.int32), upstream, 0.0)

    of_entropy = load_or(grad_entropy, row, zero)
    per_p = load_or(grad_sum_p_squared, row, zero) * 2.0
    constant = load_or(grad_logsumexp, row, zero) - direct_sum
    constant = constant - of_entropy * tl.load(state + 3) - per_p * tl.load(state + 4)
    per_log2 = of_entropy * -LN2 * inverse_temperature

    logprob = log_probability(z, tl.load(state), tl.load(state + 1), inverse_temperature)
    log2_p = tl.maximum(logprob * LOG2E, UNDERFLOW)
    p = exp2_bounded(log2_p)
    factor = tl.fma(per_log2, log2_p, constant * inverse_temperature)
    factor = tl.fma(per_p * inverse_temperature, p, factor)
    result = tl.fma(p, factor, direct * inverse_temperature)
    if CAPPED:
        tanh = z * tl.div_rn(1.0, cap)
        result *= tl.maximum(tl.fma(-tanh, tanh, 1.0), 0.0)
    in_row = column < whole_vectors(width, logits.data, ALIGNED)
    tl.store(row_start(grad, row, ALIGNED) + column, tl.where(inside, result, 0.0), mask=in_row)
