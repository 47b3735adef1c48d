"""The two kernels of `route`. A program takes a few tokens, with all their experts."""

from typing import Any

import triton
import triton.language as tl

from samebits.core.numerics.triton import (
    INF,
    LOG2E,
    LOWEST_SIGMOID_ARGUMENT,
    divide,
    exp2,
    max_nan,
    negated,
    times_sigmoid,
    tree_sum,
)
from samebits.core.triton import Kernel, RowsArgument, next_power_of_2
from samebits.moe import contract
from samebits.moe.calls import Route, RouteGrad, Routing, Single
from samebits.moe.triton.rows import load_at, narrow_rows

_TOKENS = tl.constexpr(4)  # one for each warp
_CHOICES = tl.constexpr(contract.MOST_CHOICES)
_GROUPS = tl.constexpr(contract.MOST_GROUPS)
_SIGMOID_EPSILON = tl.constexpr(contract.SIGMOID_EPSILON)
_NAN_RANK = tl.constexpr(contract.NAN_RANK)
_OUTSIDE_TOP_GROUPS = tl.constexpr(contract.OUTSIDE_TOP_GROUPS)
_TAKEN = tl.constexpr(contract.OUTSIDE_TOP_GROUPS - 1)


def route(call: Route, out: Routing) -> None:
    if call.logits.numel():
        grid, arguments = _plan(call)
        _forward(
            grid,
            **narrow_rows(logits=call.logits, bias=call.bias, replay=call.replay),
            **out._asdict(),
            **arguments,
            k=call.k,
            groups=call.groups,
            top_groups=call.top_groups,
            group_max=int(call.group_max),
        )


def route_backward(call: RouteGrad, out: Single) -> None:
    if call.logits.numel():
        grid, arguments = _plan(call)
        rows = narrow_rows(logits=call.logits, experts=call.experts, upstream=call.upstream)
        _backward(grid, **rows, **arguments, grad_logits=out.result, k=call.experts.shape[-1])


def _plan(call: Route | RouteGrad) -> tuple[tuple[int], dict[str, Any]]:
    count = call.logits.shape[-1]
    tokens = call.logits.numel() // count
    return (triton.cdiv(tokens, _TOKENS.value),), {
        "tokens": tokens,
        "count": count,
        "sigmoid": int(call.sigmoid),
        "normalize": int(call.normalize),
        "scale": call.scale,
        "EXPERTS": max(next_power_of_2(count), 128),
    }


@Kernel
def _forward(
    logits: RowsArgument,
    bias: RowsArgument,
    replay: RowsArgument,
    weights: tl.tensor,
    experts: tl.tensor,
    tokens: tl.int64,
    count: tl.int32,
    k: tl.int32,
    sigmoid: tl.int32,
    normalize: tl.int32,
    scale: tl.float32,
    groups: tl.int32,
    top_groups: tl.int32,
    group_max: tl.int32,
    EXPERTS: tl.constexpr,
) -> None:
    """Grid: blocks of tokens."""
    token, stored = _program_tokens(tokens)
    expert, choice = tl.arange(0, EXPERTS)[None, :], tl.arange(0, _CHOICES)[None, :]
    keys = _load_logits(logits, token, expert, count)
    if replay is not None:
        ids = load_at(replay, token, choice, choice < k).to(tl.int64)
    else:
        if bias is not None:
            biases = tl.load(bias.data + expert, expert < count, other=0).to(tl.float32)
            ranks = _ranks(_scores(keys, sigmoid) + biases)
        else:
            ranks = _ranks(keys)
            if groups > 1:
                ranks = _ranks(_scores(keys, sigmoid))
        ranks = tl.where(expert < count, ranks, _TAKEN)
        if groups > 1:
            ranks = _keep_top_groups(ranks, count // groups, groups, top_groups, group_max)
        taken = tl.zeros((_TOKENS, _CHOICES), tl.int32)
        for j in range(k):
            _, winner, ranks = _take_best(ranks)
            taken = tl.where(choice == j, winner, taken)
        ids = taken.to(tl.int64)

    valid = (choice < k) & (ids >= 0) & (ids < count)
    _, shares = _weigh(logits, keys, token, ids, valid, sigmoid, normalize)
    tl.store(weights + token * k + choice, shares * scale, stored & (choice < k))
    tl.store(experts + token * k + choice, ids, stored & (choice < k))


@Kernel
def _backward(
    logits: RowsArgument,
    experts: RowsArgument,
    upstream: RowsArgument,
    grad_logits: tl.tensor,
    tokens: tl.int64,
    count: tl.int32,
    k: tl.int32,
    sigmoid: tl.int32,
    normalize: tl.int32,
    scale: tl.float32,
    EXPERTS: tl.constexpr,
) -> None:
    """Grid: blocks of tokens. Each choice has a term, which is added at its expert."""
    token, stored = _program_tokens(tokens)
    expert, choice = tl.arange(0, EXPERTS)[None, :], tl.arange(0, _CHOICES)[None, :]
    all_logits = _load_logits(logits, token, expert, count)
    ids = load_at(experts, token, choice, choice < k)
    valid = (choice < k) & (ids >= 0) & (ids < count)
    scores, shares = _weigh(logits, all_logits, token, ids, valid, sigmoid, normalize)
    grad_shares = load_at(upstream, token, choice, valid).to(tl.float32) * scale
    mean = tree_sum(grad_shares * shares)[:, None] + 0.0
    terms = tl.where(normalize != 0, grad_shares - mean, grad_shares) * shares
    terms = tl.where(sigmoid != 0, terms * (1.0 - scores), terms)

    grads = tl.zeros((_TOKENS, EXPERTS), tl.float32)
    if sigmoid + normalize == 0:
        grads = tl.where(mean == 0, 0.0, _scores(all_logits, sigmoid) * negated(mean))
    targets, term_bits = tl.where(valid, ids, -1).to(tl.int32), terms.to(tl.int32, bitcast=True)
    for j in range(k):
        target = tl.sum(tl.where(choice == j, targets, 0), 1, keep_dims=True)
        term = tl.sum(tl.where(choice == j, term_bits, 0), 1, keep_dims=True)
        grads = tl.where(expert == target, grads + term.to(tl.float32, bitcast=True), grads)
    tl.store(grad_logits + token * count + expert, grads, stored & (expert < count))


@triton.jit
def _program_tokens(tokens: tl.tensor) -> tl.tuple:
    """A column of tokens, and which of them to store: the last one stands in for absent ones."""
    token = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    return tl.minimum(token, tokens - 1), token < tokens


@triton.jit
def _load_logits(
    logits: RowsArgument, token: tl.tensor, expert: tl.tensor, count: tl.tensor
) -> tl.tensor:
    loaded = load_at(logits, token, expert, expert < count).to(tl.float32)
    return tl.where(expert < count, loaded, -INF)


@triton.jit
def _exponential(x: tl.tensor) -> tl.tensor:
    return exp2(x * LOG2E)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return times_sigmoid(1.0, max_nan(x, LOWEST_SIGMOID_ARGUMENT))[0]


@triton.jit
def _highest(x: tl.tensor) -> tl.tensor:
    """By rank, since `tl.max` drops a NaN."""
    return _keys(tl.max(_ranks(x), 1, keep_dims=True))


@triton.jit
def _softmax(all_logits: tl.tensor, some_logits: tl.tensor) -> tl.tensor:
    highest = _highest(all_logits)
    total = tree_sum(_exponential(all_logits - highest))[:, None]
    return divide(_exponential(some_logits - highest), tl.broadcast_to(total, some_logits.shape))


@triton.jit
def _scores(all_logits: tl.tensor, sigmoid: tl.tensor) -> tl.tensor:
    return _sigmoid(all_logits) if sigmoid != 0 else _softmax(all_logits, all_logits)


@triton.jit
def _weigh(
    logits: RowsArgument,
    all_logits: tl.tensor,
    token: tl.tensor,
    ids: tl.tensor,
    valid: tl.tensor,
    sigmoid: tl.tensor,
    normalize: tl.tensor,
) -> tl.tuple:
    """The choices' scores, and their weights before the scale."""
    chosen = load_at(logits, token, ids, valid).to(tl.float32)
    if sigmoid != 0:
        scores = _sigmoid(chosen)
    elif normalize != 0:
        scores = _exponential(chosen - _highest(tl.where(valid, chosen, -INF)))
    else:
        scores = _softmax(all_logits, chosen)
    shares = scores
    if normalize != 0:
        total = tree_sum(tl.where(valid, scores, 0.0))[:, None]
        total = tl.where(sigmoid != 0, total + _SIGMOID_EPSILON, total)
        shares = divide(scores, tl.broadcast_to(total, scores.shape))
    return scores, tl.where(valid, shares, 0.0)


@triton.jit
def _flip_negative(bits: tl.tensor) -> tl.tensor:
    return tl.where(bits < 0, bits ^ _NAN_RANK, bits)


@triton.jit
def _ranks(keys: tl.tensor) -> tl.tensor:
    bits = tl.where(keys == 0, 0, keys.to(tl.int32, bitcast=True))
    return tl.where(keys != keys, _NAN_RANK, _flip_negative(bits))


@triton.jit
def _keys(ranks: tl.tensor) -> tl.tensor:
    return _flip_negative(ranks).to(tl.float32, bitcast=True)


@triton.jit
def _take_best(ranks: tl.tensor) -> tl.tuple:
    """Each row's highest rank, the lowest index that has it, and the ranks without that one."""
    index = tl.arange(0, ranks.shape[1])[None, :]
    best = tl.max(ranks, 1, keep_dims=True)
    winner = tl.min(tl.where(ranks == best, index, ranks.shape[1]), 1, keep_dims=True)
    return best, winner, tl.where(index == winner, _TAKEN, ranks)


@triton.jit
def _keep_top_groups(
    ranks: tl.tensor,
    size: tl.tensor,
    groups: tl.tensor,
    top_groups: tl.tensor,
    group_max: tl.tensor,
) -> tl.tensor:
    group_of = tl.arange(0, ranks.shape[1])[None, :] // size
    group_ranks = tl.full((_TOKENS, _GROUPS), _TAKEN, tl.int32)
    for group in range(groups):
        best, _winner, others = _take_best(tl.where(group_of == group, ranks, _TAKEN))
        if group_max == 0:
            best = _ranks(_keys(best) + _keys(tl.max(others, 1, keep_dims=True)))
        group_ranks = tl.where(tl.arange(0, _GROUPS)[None, :] == group, best, group_ranks)
    kept = tl.minimum(ranks, _OUTSIDE_TOP_GROUPS)
    for _ in range(top_groups):
        _best, top_group, group_ranks = _take_best(group_ranks)
        kept = tl.where(group_of == top_group, ranks, kept)
    return kept
