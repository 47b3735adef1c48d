"""Moving rows to their experts and back. The loops go over a token's k choices."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits.core.numerics.reference import pairwise_sum
from samebits.moe.calls import Combine, CombineGrad, CombineGrads, Dispatch, Dispatched, Single
from samebits.moe.contract import PARTIAL_SUMS


def dispatch(call: Dispatch, out: Dispatched) -> None:
    ids, count, device = call.experts.flatten().long(), call.num_experts, call.x.device
    dropped = (ids < 0) | (ids >= count)
    buckets, sources = ids.masked_fill(dropped, count).sort(stable=True)
    out.offsets.copy_(torch.searchsorted(buckets, torch.arange(count + 1, device=device)))
    rows = torch.empty_like(ids).scatter_(0, sources, torch.arange(len(ids), device=device))
    out.order.view(-1).copy_(rows.where(~dropped, ~rows))
    tokens = call.x.reshape(-1, call.x.shape[-1])
    torch.index_select(tokens, 0, sources // call.experts.shape[-1], out=out.rows)
    out.rows.masked_fill_((buckets == count)[:, None], 0.0)


def combine(call: Combine, out: Single) -> None:
    result = out.result.view(-1, out.result.shape[-1])
    total = torch.zeros_like(result, dtype=torch.float32)
    for choice in _choices(call.order, call.weights):
        terms = call.rows.index_select(0, choice.row).float().mul_(choice.weight)
        total += terms.masked_fill_(choice.dropped, 0.0)  # the total is never -0, so it stays
    result.copy_(total)


def combine_backward(call: CombineGrad, out: CombineGrads) -> None:
    upstream = call.upstream.reshape(-1, call.upstream.shape[-1]).float()
    for j, choice in enumerate(_choices(call.order, call.weights)):
        if out.grad_rows is not None:
            grads = (upstream * choice.weight).masked_fill_(choice.dropped, 0.0)
            out.grad_rows.index_copy_(0, choice.row, grads.to(out.grad_rows.dtype))
        if out.grad_weights is not None and call.rows is not None:
            dots = _row_sums(call.rows.index_select(0, choice.row).float().mul_(upstream))
            dots.masked_fill_(choice.dropped, 0.0).masked_fill_(choice.broken, math.nan)
            out.grad_weights.view(-1, call.order.shape[-1])[:, j : j + 1] = dots


class _Choice(NamedTuple):
    """The j-th of each token. All but `row` are columns."""

    row: Tensor
    weight: Tensor
    dropped: Tensor
    broken: Tensor  # it names no row, and gets row 0 with a NaN weight


def _choices(order: Tensor, weights: Tensor | None) -> Iterator[_Choice]:
    entries = order.reshape(-1, order.shape[-1]).mT[..., None]
    rows = torch.maximum(entries, ~entries).long()
    broken = rows >= order.numel()
    if weights is None:
        weights = torch.ones_like(order, dtype=torch.float32)
    factors = weights.reshape(-1, order.shape[-1]).mT[..., None].float().where(~broken, math.nan)
    fields = rows.masked_fill(broken, 0)[..., 0], factors, (entries < 0) & ~broken, broken
    return map(_Choice._make, zip(*fields, strict=True))


def _row_sums(terms: Tensor) -> Tensor:
    partial_sums = terms.new_zeros(len(terms), PARTIAL_SUMS)
    for part in pad(terms, (0, -terms.shape[1] % PARTIAL_SUMS)).split(PARTIAL_SUMS, 1):
        partial_sums += part
    return pairwise_sum(partial_sums)[:, None]
