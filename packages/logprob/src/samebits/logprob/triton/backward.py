"""Backward: each program recomputes one tile of probabilities from its row's state."""

import triton
import triton.language as tl

from samebits.core.layout import as_rows
from samebits.core.numerics.triton import LN2, LOG2E, divide, exp2_bounded, tree_sum
from samebits.core.triton import (
    Kernel,
    RowsArgument,
    load_or,
    row_and_tile,
    row_start,
    rows_argument,
    whole_vectors,
)
from samebits.logprob import contract
from samebits.logprob.calls import LogitsGrad, ScoreGrad, targets_per_row
from samebits.logprob.triton.elements import (
    STATE_WIDTH,
    UNDERFLOW,
    load_capped,
    log_probability,
)

TILE = 2048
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
    _backward(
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
    """Grid: one program a row. It sums log_softmax's upstream gradient in the contract's order."""
    row = tl.program_id(0).to(tl.int64)
    start, end = row_start(dense, row, ALIGNED), whole_vectors(vocab_size, dense.data, ALIGNED)
    lanes = tl.zeros((_GRADIENT_LANES,), tl.float32)
    for step in range(tl.cdiv(end, _GRADIENT_LANES)):
        column = step * _GRADIENT_LANES + tl.arange(0, _GRADIENT_LANES)
        lanes += tl.load(start + column, mask=column < end, other=0.0)
    tl.store(sums + row + tl.arange(0, 1), tree_sum(lanes[None, :]))


@Kernel
def _backward(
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
    """Grid: rows x tiles. A program stores one tile of the logits' gradient.

    `dense` replaces `targets` for log_softmax, which has an upstream gradient for every column.
    """
    row, tile = row_and_tile(tl.cdiv(width, TILE))
    column = tile * TILE + tl.arange(0, TILE)
    state += row * STATE_WIDTH
    active = tl.load(state + 2) != 0

    zero = tl.zeros((), tl.float32)
    direct_sum, has_target = load_or(dense_sums, row, zero), False
    if targets is not None:
        for k in range(row * per_row, (row + 1) * per_row):
            target, upstream = _load_target(targets, grad_logprob, k, ignore_index)
            direct_sum += upstream
            has_target |= (target >= tile * TILE) & (target < (tile + 1) * TILE)
    entropy_grad = load_or(grad_entropy, row, zero)
    p_coeff = load_or(grad_sum_p_squared, row, zero) * 2.0
    constant = load_or(grad_logsumexp, row, zero) - direct_sum
    constant = constant - entropy_grad * tl.load(state + 3) - p_coeff * tl.load(state + 4)
    coefficients = (constant, entropy_grad * -LN2, p_coeff)
    mask = active & (column < whole_vectors(vocab_size, logits.data, ALIGNED))
    z = load_capped(row_start(logits, row, ALIGNED) + column, mask, cap, CAPPED)

    # `direct` is the upstream gradient of each column's own log-prob. Most tiles have no target.
    if dense is not None:
        direct = zero + tl.load(row_start(dense, row, ALIGNED) + column, mask=mask, other=0.0)
        result = _gradient(z, direct, state, coefficients, cap, CAPPED)
    elif has_target:
        direct = tl.zeros((TILE,), tl.float32)
        if targets is not None:
            for k in range(row * per_row, (row + 1) * per_row):
                target, upstream = _load_target(targets, grad_logprob, k, ignore_index)
                direct += tl.where(column == target, upstream, 0.0)
        result = _gradient(z, direct, state, coefficients, cap, CAPPED)
    else:
        result = _gradient(z, zero, state, coefficients, cap, CAPPED)
    in_row = column < whole_vectors(width, logits.data, ALIGNED)
    tl.store(row_start(grad, row, ALIGNED) + column, tl.where(mask, result, 0.0), mask=in_row)


@triton.jit
def _load_target(
    targets: tl.tensor, grads: tl.tensor, k: tl.tensor, ignored: tl.tensor
) -> tl.tuple:
    target = tl.load(targets + k).to(tl.int64)
    return target, tl.where(target != ignored, tl.load(grads + k), 0.0)


@triton.jit
def _gradient(
    z: tl.tensor,
    direct: tl.tensor,
    state: tl.tensor,
    coefficients: tl.tuple,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
) -> tl.tensor:
    """`(direct + p * (constant + log2_p_coeff * log2(p) + p_coeff * p)) / temperature`."""
    constant, log2_p_coeff, p_coeff = coefficients
    inverse_temperature = tl.load(state + 2)
    logprob = log_probability(z, tl.load(state), tl.load(state + 1), inverse_temperature)
    log2_p = tl.maximum(logprob * LOG2E, UNDERFLOW)
    p = exp2_bounded(log2_p)
    factor = tl.fma(log2_p_coeff * inverse_temperature, log2_p, constant * inverse_temperature)
    factor = tl.fma(p_coeff * inverse_temperature, p, factor)
    result = tl.fma(p, factor, direct * inverse_temperature)
    if CAPPED:
        tanh = z * divide(1.0, cap)
        result *= tl.maximum(tl.fma(-tanh, tanh, 1.0), 0.0)
    return result
