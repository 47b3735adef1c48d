"""Scores, the selection and the weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.numerics import LOG2E, LOWEST_SIGMOID_ARGUMENT, f32
from samebits.core.numerics.reference import divide, exp2, tree_sum
from samebits.core.numerics.sigmoid import Sigmoid
from samebits.moe.calls import Route, RouteGrad, Routing, Single
from samebits.moe.contract import MOST_EXPERTS, NAN_RANK, OUTSIDE_TOP_GROUPS, SIGMOID_EPSILON


def route(call: Route, out: Routing) -> None:
    logits = call.logits.float()
    out.experts.copy_(_select(call, logits) if call.replay is None else call.replay)
    out.weights.copy_(_weigh(call, logits, out.experts).shares * f32(call.scale))


def route_backward(call: RouteGrad, out: Single) -> None:
    logits = call.logits.float()
    ids, valid, scores, shares = _weigh(call, logits, call.experts)
    grad_shares = (call.upstream.float() * f32(call.scale)).where(valid, 0.0)
    mean = tree_sum(grad_shares * shares)[..., None] + 0.0
    terms = (grad_shares - mean if call.normalize else grad_shares) * shares
    if call.sigmoid:
        terms = terms * (1.0 - scores)
    if call.sigmoid or call.normalize:
        grads = torch.zeros_like(logits)
    else:
        grads = (_softmax(logits) * -mean).where(mean != 0, 0.0)
    terms = terms.where(valid, -0.0)  # x + -0 is always x
    for id_, term in zip(ids.split(1, -1), terms.split(1, -1), strict=True):  # ids may repeat
        grads.scatter_(-1, id_, grads.gather(-1, id_) + term)
    out.result.copy_(grads)


class _Weights(NamedTuple):
    ids: Tensor  # 0 where not valid
    valid: Tensor
    scores: Tensor
    shares: Tensor  # the weights before the scale


def _weigh(call: Route | RouteGrad, logits: Tensor, experts: Tensor) -> _Weights:
    valid = (experts >= 0) & (experts < logits.shape[-1])
    ids = experts.where(valid, 0)
    chosen = logits.gather(-1, ids)
    if call.sigmoid:
        scores = _sigmoid(chosen)
    elif call.normalize:
        scores = _exponential(chosen - chosen.where(valid, -math.inf).amax(-1, keepdim=True))
    else:
        scores = _softmax(logits).gather(-1, ids)
    shares = scores
    if call.normalize:
        total = tree_sum(scores.where(valid, 0.0))[..., None]
        shares = divide(scores, total + f32(SIGMOID_EPSILON) if call.sigmoid else total)
    return _Weights(ids, valid, scores, shares.where(valid, 0.0))


def _select(call: Route, logits: Tensor) -> Tensor:
    keys = logits
    if call.bias is not None or call.groups > 1:
        keys = _sigmoid(logits) if call.sigmoid else _softmax(logits)
    if call.bias is not None:
        keys = keys + call.bias.float()
    ranks = _ranks(keys)
    if call.groups > 1:
        keys, ranks = (x.unflatten(-1, (call.groups, -1)) for x in (keys, ranks))
        best = keys.gather(-1, _top(ranks, 1 if call.group_max else 2))
        top_groups = _top(_ranks(tree_sum(best)), call.top_groups)
        kept = torch.zeros_like(ranks[..., 0], dtype=torch.bool).scatter_(-1, top_groups, True)
        ranks = ranks.where(kept[..., None], OUTSIDE_TOP_GROUPS).flatten(-2)
    return _top(ranks, call.k)


def _ranks(keys: Tensor) -> Tensor:
    bits = (keys + 0.0).view(torch.int32)
    return bits.where(bits >= 0, bits ^ NAN_RANK).masked_fill_(keys.isnan(), NAN_RANK)


def _top(ranks: Tensor, k: int) -> Tensor:
    """With the index in the low bits there are no ties, whose order `topk` doesn't promise."""
    index = torch.arange(ranks.shape[-1], device=ranks.device)
    return (ranks.long() * MOST_EXPERTS - index).topk(k).indices


def _exponential(x: Tensor) -> Tensor:
    return exp2(x * f32(LOG2E))


def _sigmoid(x: Tensor) -> Tensor:
    return Sigmoid(x.clamp(min=LOWEST_SIGMOID_ARGUMENT)).times(torch.ones_like(x))


def _softmax(logits: Tensor) -> Tensor:
    terms = _exponential(logits - logits.amax(-1, keepdim=True))
    return divide(terms, tree_sum(terms)[..., None])
