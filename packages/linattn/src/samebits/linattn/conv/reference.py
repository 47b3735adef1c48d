"""The contract in PyTorch, for any device. It reads no tensor's values on the host."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits.core.layout import row_batches
from samebits.core.numerics import LOWEST_SIGMOID_ARGUMENT
from samebits.core.numerics.reference import fma, tree_sum
from samebits.core.numerics.sigmoid import Sigmoid
from samebits.linattn.conv.calls import (
    Call,
    Convolve,
    Convolved,
    ConvolveGrad,
    Grads,
    finished_if_empty,
    sequence_count,
    sizes_of,
)
from samebits.linattn.conv.contract import BROKEN, FOLD_LANES, GRADIENT_TILE, HISTORY, PADDING
from samebits.linattn.slots import writes_to


def convolve(call: Convolve, out: Convolved) -> None:
    if finished_if_empty(call, out):
        return
    sequences = _sequences(call)
    owners, positions = _tokens(call, sequences)
    inputs, output = _Inputs(call, sequences), out.output.view(-1, call.x.shape[-1])
    taps, bias = _parameters(call)
    for rows in _batches(output):
        z, position = bias, positions[rows]
        for lag in reversed(range(len(taps))):
            z = fma(inputs.at(owners[rows], position.clamp(min=0) - lag).float(), taps[lag], z)
        if call.silu:
            sigmoid = Sigmoid(z.clamp(min=LOWEST_SIGMOID_ARGUMENT))
            z = sigmoid.times(sigmoid.z)
        output[rows] = _with_faults(z, position)

    if call.state is not None and sequence_count(call):
        writes = writes_to(sequences.slots[:-1].where(sequences.faults[:-1] == 0, -1))
        lengths = sequences.lengths[writes.entries]
        columns = range(-call.state.shape[2], 0)
        newest = [inputs.at(writes.entries, lengths + column) for column in columns]
        writes.store(call.state, torch.stack(newest, -1))


def convolve_backward(call: ConvolveGrad, out: Grads) -> None:
    if finished_if_empty(call, out):
        return
    channels, (taps, bias) = call.x.shape[-1], _parameters(call)
    positions = _tokens(call, _sequences(call))[1]
    # With room at each end, row r + HISTORY of these three is token r.
    reaches = pad(positions.where(positions != BROKEN, 0), (HISTORY, HISTORY), value=PADDING)[
        :, None
    ]
    x, grads = (
        pad(tokens.reshape(-1, channels).float(), (0, 0, HISTORY, HISTORY))
        for tokens in (call.x, call.upstream)
    )

    def shifted(tensor: Tensor, rows: slice, by: int) -> Tensor:
        return tensor[rows.start + HISTORY + by : rows.stop + HISTORY + by]

    batches = list(_batches(x[HISTORY:-HISTORY]))
    for rows in batches if call.silu else ():
        z = bias
        for lag in reversed(range(len(taps))):
            z = fma(shifted(x, rows, -lag), taps[lag], z).where(shifted(reaches, rows, 0) >= lag, z)
        shifted(grads, rows, 0).mul_(Sigmoid(z.clamp(min=LOWEST_SIGMOID_ARGUMENT)).slope())
    grads[HISTORY:-HISTORY].masked_fill_((positions == BROKEN)[:, None], math.nan)

    if out.x is not None:
        for rows in batches:
            total = torch.zeros_like(bias)
            for lag, tap in enumerate(taps):
                added = fma(shifted(grads, rows, lag), tap, total)
                total = added.where(shifted(reaches, rows, lag) >= lag, total)
            out.x.view(-1, channels)[rows] = total
    if call.wants_weight or call.wants_bias:
        weight_sums, bias_sums = _tile_sums(call, x, grads, reaches)
        if out.weight is not None:
            out.weight.copy_(_folded(weight_sums).flip(0).mT)
        if out.bias is not None:
            out.bias.copy_(_folded(bias_sums)[0])


class _Sequences(NamedTuple):
    """Each has one more entry, for the padding past the last sequence."""

    starts: Tensor  # among all the batch's tokens
    lengths: Tensor
    slots: Tensor
    faults: Tensor  # PADDING, BROKEN or 0


def _sequences(call: Call) -> _Sequences:
    batch, length, _ = sizes_of(call)
    slots = torch.arange(sequence_count(call) + 1, device=call.x.device)
    offsets = slots * length if call.cu_seqlens is None else call.cu_seqlens.long()
    starts, ends, slots = offsets[:-1], offsets[1:], slots[:-1]
    broken = (starts < 0) | (ends < starts) | (ends > batch * length)
    if isinstance(call, Convolve) and call.state is not None and call.slots is not None:
        slots = call.slots.long()
        broken |= (slots < -1) | (slots >= len(call.state))
    faults = torch.where(broken, BROKEN, torch.where(slots == -1, PADDING, 0))
    starts, lengths, slots = (
        pad(x.where(faults == 0, 0), (0, 1)) for x in (starts, ends - starts, slots)
    )
    return _Sequences(starts, lengths, slots, pad(faults, (0, 1), value=PADDING))


def _tokens(call: Call, sequences: _Sequences) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its position there, or else its fault."""
    batch, length, _ = sizes_of(call)
    tokens = torch.arange(batch * length, device=call.x.device)
    if call.cu_seqlens is None:
        owners = tokens // max(length, 1)
    else:
        owners = torch.searchsorted(call.cu_seqlens[1:].long().contiguous(), tokens, right=True)
    positions, faults = tokens - sequences.starts[owners], sequences.faults[owners]
    return owners, positions.where(positions >= 0, BROKEN).where(faults == 0, faults)


class _Inputs:
    """The tokens, and at negative positions what came before each sequence."""

    def __init__(self, call: Convolve, sequences: _Sequences) -> None:
        channels, width = call.weight.shape
        self.starts = sequences.starts
        self.columns = width if call.state is None else call.state.shape[2]
        history = call.x.new_zeros(len(self.starts), self.columns, channels)
        if call.state is not None:
            history[:-1] = call.state[sequences.slots[:-1]].mT
        if call.has_initial_state is not None:
            history[:-1].masked_fill_(~call.has_initial_state[:, None, None], 0.0)
        self.first_token = len(history) * self.columns
        self.rows = torch.cat([history.flatten(0, 1), call.x.reshape(-1, channels)])

    def at(self, owners: Tensor, positions: Tensor) -> Tensor:
        origins = (self.first_token + self.starts[owners], (owners + 1) * self.columns)
        return self.rows.index_select(0, torch.where(positions >= 0, *origins) + positions)


def _parameters(call: Call) -> tuple[Tensor, Tensor]:
    """The taps by lag, where lag 0 is the token's own, and the bias."""
    taps = call.weight.float().mT.flip(0).contiguous()
    return taps, torch.zeros_like(taps[0]) if call.bias is None else call.bias.float()


def _batches(rows: Tensor) -> Iterator[slice]:
    return (batch for batch, _ in row_batches(rows)) if len(rows) else iter(())


def _with_faults(values: Tensor, positions: Tensor) -> Tensor:
    column = positions[:, None]
    return values.masked_fill_(column == PADDING, 0.0).masked_fill_(column == BROKEN, math.nan)


def _tile_sums(call: Call, x: Tensor, grads: Tensor, reaches: Tensor) -> tuple[Tensor, Tensor]:
    """`[tiles, W, C]` by lag, and `[tiles, 1, C]` for the bias. All tiles advance together."""
    (batch, length, channels), width = sizes_of(call), call.weight.shape[1]
    lags, offsets = (torch.arange(n, device=x.device) for n in (width, min(GRADIENT_TILE, length)))
    tokens = torch.arange(0, length, GRADIENT_TILE, device=x.device)[:, None] + offsets
    rows = torch.arange(batch, device=x.device)[:, None, None] * length + tokens + HISTORY
    rows = rows.where(tokens < length, len(x) - 1).flatten(0, 1)  # the last row is padding
    weight_sums, bias_sums = (x.new_zeros(len(rows), n, channels) for n in (width, 1))
    for row in rows.split(1, 1):
        grad, reach = grads[row], reaches[row]
        added = fma(x[row - lags], grad, weight_sums)
        weight_sums = added.where(reach >= lags[:, None], weight_sums)
        bias_sums += grad.where(reach >= 0, 0.0)
    return weight_sums, bias_sums


def _folded(sums: Tensor) -> Tensor:
    lanes = sums.new_zeros(FOLD_LANES, *sums.shape[1:])
    for part in sums.split(FOLD_LANES):
        lanes[: len(part)] += part
    return tree_sum(lanes.movedim(0, -1))
