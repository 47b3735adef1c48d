"""The reference backend: the contract in PyTorch, for any device."""

import math

import torch
from torch import Tensor

from samebits.adaln.calls import STATE_WIDTH, Gradients, Modulate, Modulated, ModulateGrad
from samebits.adaln.layout import Layout, Tiling, layout_of, tables_of, tiling_of
from samebits.adaln.plan import fill_gradients_without_tokens, fill_without_tokens
from samebits.core.numerics import f32
from samebits.core.numerics.reference import divide, pairwise_sum, sqrt, tree_sum

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32}


def modulate(call: Modulate, out: Modulated) -> None:
    if call.x.numel() == 0:
        return fill_without_tokens(call, out)
    shift, scale, gate, weight = tables = tables_of(call)
    layout = layout_of(call, tables)
    bank = torch.zeros(call.x.shape[:2], dtype=torch.int64, device=call.x.device)
    bank = (bank if call.indices is None else bank + call.indices).view(-1, 1)
    bad = (bank < 0) | (bank >= layout.banks)
    bank = bank.masked_fill(bad, 0)
    rows = _table_rows(bank, layout)
    mean = rstd = torch.zeros_like(bank, dtype=torch.float32)
    zero = mean.masked_fill(bad, math.nan)

    def step(value: Tensor) -> Tensor:
        return value.to(call.x.dtype).float() if call.rounding == "eager" else value

    x = _flat(call.x)
    if gate is not None and call.branch is not None and out.updated is not None:
        x = (x + step(_flat(gate)[rows] * _flat(call.branch))).masked_fill(bad, math.nan)
        _write(out.updated, x)
        x = _flat(out.updated)
    if gate is not None and out.gate_copy is not None:
        bits = gate.view(_INTEGER_OF_SIZE[gate.itemsize])
        if call.indices is not None:
            bits = bits[rows].masked_fill(bad, -1)  # NaN in every type
        _write(out.gate_copy.view(bits.dtype), bits)
    if scale is not None and out.y is not None:
        if call.norm == "layer":
            mean = divide(tree_sum(x), layout.width)[:, None]
        centred = x - mean
        variance = divide(tree_sum(centred * centred), layout.width)[:, None]
        rstd = divide(1.0, sqrt(variance + f32(call.eps))) + zero
        y = centred * rstd if weight is None else centred * rstd * weight.float()
        y = step(step(y) * step(1.0 + _flat(scale)[rows]))
        _write(out.y, y if shift is None else y + _flat(shift)[rows])
    _write(out.state, torch.cat([mean, rstd, bank.float(), zero], 1))


def modulate_backward(call: ModulateGrad, out: Gradients) -> None:
    if call.state.numel() == 0:
        return fill_gradients_without_tokens(call, out)
    _, scale, gate, weight = tables = tables_of(call)
    layout = layout_of(call, tables)
    mean, rstd, bank, zero = call.state.reshape(-1, STATE_WIDTH).split(1, 1)
    bank = bank.long()
    rows = _table_rows(bank, layout)
    terms: dict[str, Tensor] = {}  # of each table's gradient, one row a token

    grad = torch.zeros_like(zero).expand(-1, layout.width)
    if scale is not None and call.x is not None and call.grad_y is not None:
        n, g = (_flat(call.x) - mean) * rstd, _flat(call.grad_y)
        terms["shift"], terms["scale"] = g, g * (n if weight is None else n * weight.float())
        g = g * (1.0 + _flat(scale)[rows])
        if weight is not None:
            terms["weight"], g = g * n, g * weight.float()
        mean_g = _pairwise_mean(g) if call.norm == "layer" else 0.0
        grad = ((g - mean_g) - n * _pairwise_mean(g * n)) * rstd + 0.0
    if gate is not None and call.branch is not None and out.x is not None:
        grad = grad.to(out.x.dtype).float() + zero
        if call.grad_updated is not None:
            grad = (grad + _flat(call.grad_updated)).to(out.x.dtype).float()
        terms["gate"] = grad * _flat(call.branch)
        _write(out.branch, grad * _flat(gate)[rows])
    elif call.grad_gate_copy is not None:
        terms["gate"] = _flat(call.grad_gate_copy)
    _write(out.x, grad)

    tiling, grads = tiling_of(call, layout), tables_of(out)
    for name, target in grads._asdict().items():
        if target is None:
            continue
        if name not in terms:
            target.zero_()
        elif name == "weight":
            _write(target, _fold(_partials(terms[name], bank, tiling).flatten(0, 2)))
        elif call.rows_by == "token" or len(terms[name]) < layout.tokens:  # one term a row
            _write(target, terms[name] + 0.0)
        else:
            _write(target, _fold(_partials(terms[name], bank, tiling).permute(1, 2, 0, 3)))


def _flat(tensor: Tensor) -> Tensor:
    return tensor.float().reshape(-1, tensor.shape[-1])


def _write(target: Tensor | None, values: Tensor) -> None:
    if target is not None:
        target.copy_(values.reshape(target.shape))


def _table_rows(bank: Tensor, layout: Layout) -> Tensor:
    tokens = torch.arange(layout.tokens, device=bank.device)
    return bank[:, 0] * layout.groups + tokens // layout.length


def _pairwise_mean(values: Tensor) -> Tensor:
    return (pairwise_sum(values)[:, None] + 0.0) * f32(1 / values.shape[1])


def _partials(terms: Tensor, bank: Tensor, tiling: Tiling) -> Tensor:
    """`[groups, tiles, banks, H]`: each bank's terms in each tile, added in order."""
    groups, length, banks, tile, tiles = tiling
    terms, bank = terms.reshape(groups, length, -1), bank.view(groups, length)
    sums = terms.new_zeros((groups, tiles, banks, terms.shape[2]))
    group = torch.arange(groups, device=terms.device)[:, None]
    number = torch.arange(tiles, device=terms.device)
    for position in range(tile):
        chosen = bank[:, position::tile]  # the last tile may have ended
        sums[group, number[: chosen.shape[1]], chosen] += terms[:, position::tile]
    return sums


def _fold(terms: Tensor) -> Tensor:
    total = torch.zeros_like(terms[0])
    for term in terms:
        total += term
    return total
