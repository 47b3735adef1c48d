"""Backward: one kernel for the gradient of x and each tile's sums, and one that folds those."""

import triton
import triton.language as tl

from samebits.core.numerics.triton import nan, tree_sum
from samebits.core.triton import Kernel, aligned_start, whole_vectors
from samebits.linattn.conv import calls, contract
from samebits.linattn.conv.calls import ConvolveGrad, Grads
from samebits.linattn.conv.triton.channels import (
    Strided,
    load_parameters,
    load_tokens,
    parameter_arguments,
    silu_and_slope,
    token_arguments,
    widened,
    window_sum,
)
from samebits.linattn.conv.triton.sequences import (
    ALL_FULL,
    BROKEN,
    HISTORY,
    STEP,
    find_reaches,
    reach_in,
)

_TILE = tl.constexpr(contract.GRADIENT_TILE)
_FOLD_LANES = tl.constexpr(contract.FOLD_LANES)
_TAPS = tl.constexpr(contract.MOST_TAPS)
_SUMS = tl.constexpr(contract.MOST_TAPS + 1)  # by lag, then the bias
_FOLDED = tl.constexpr(128)  # sums in a program
_CHANNELS = tl.constexpr(512)


def convolve_backward(call: ConvolveGrad, out: Grads) -> None:
    if calls.finished_if_empty(call, out):
        return
    (batch, length, channels), width = calls.sizes_of(call), call.weight.shape[1]
    reaches, partial_sums = find_reaches(call, width - 1), calls.allocate_partial_sums(call)
    channel_tiles = triton.cdiv(channels, _CHANNELS.value)
    token_tiles = triton.cdiv(length, _TILE.value)
    _tiles(
        (batch * token_tiles * channel_tiles,),
        **token_arguments(x=call.x, upstream=call.upstream),
        **parameter_arguments(call),
        grad_x=out.x,
        partial_sums=partial_sums,
        reaches=reaches,
        words=reaches.shape[1],
        length=length,
        token_tiles=token_tiles,
        channel_tiles=channel_tiles,
    )
    if partial_sums is not None:
        _fold(
            (triton.cdiv((_SUMS.value if call.wants_bias else width) * channels, _FOLDED.value),),
            partial_sums=partial_sums,
            grad_weight=out.weight,
            grad_bias=out.bias,
            tiles=len(partial_sums),
            channels=channels,
            width=width,
        )


@Kernel
def _tiles(
    x: Strided,
    upstream: Strided,
    weight: Strided,
    bias: tl.tensor,
    grad_x: tl.tensor,
    partial_sums: tl.tensor,
    reaches: tl.tensor,
    bias_stride: tl.int64,
    words: tl.int32,
    length: tl.int32,
    channels: tl.int32,
    width: tl.int32,
    silu: tl.int32,
    token_tiles: tl.int32,
    channel_tiles: tl.int32,
    ALIGNED: tl.constexpr,
) -> None:
    """Grid: rows x tiles of tokens x tiles of channels.

    Each token's gradient adds to those of the window's inputs and of the taps. One more step, into
    the next tile, completes the last inputs' gradients.
    """
    tile, channel_tile = tl.program_id(0) // channel_tiles, tl.program_id(0) % channel_tiles
    row, first = (tile // token_tiles).to(tl.int64), tile % token_tiles * _TILE
    own_end = tl.minimum(first + _TILE, length)
    end = tl.minimum(own_end + HISTORY, length)
    channel = channel_tile * _CHANNELS + tl.arange(0, _CHANNELS)
    exists = channel < whole_vectors(channels, x.data, ALIGNED)
    history = load_tokens(x, row, first - HISTORY, end, channel, exists, HISTORY, ALIGNED)
    x_loaded = load_tokens(x, row, first, end, channel, exists, STEP, ALIGNED)
    upstream_loaded = load_tokens(upstream, row, first, end, channel, exists, STEP, ALIGNED)
    reaches += row * words
    next_word = tl.load(reaches + first // STEP)
    parameters = load_parameters(weight, bias, bias_stride, width, channel, exists)
    history, zeros = widened(history), tl.zeros((_CHANNELS,), tl.float32)
    pending, sums = (zeros, zeros, zeros), (zeros, zeros, zeros, zeros, zeros)

    for token in range(first, own_end + HISTORY, STEP):
        window, grads, word = history + widened(x_loaded), upstream_loaded, next_word
        ahead = token + STEP
        x_loaded = load_tokens(x, row, ahead, end, channel, exists, STEP, ALIGNED)
        upstream_loaded = load_tokens(upstream, row, ahead, end, channel, exists, STEP, ALIGNED)
        next_word = tl.load(reaches + tl.minimum(ahead // STEP, words - 1))
        own = token < own_end
        if (word == ALL_FULL) & own & (silu != 0):  # with constants, the selections compile away
            done, pending, sums = _step(parameters, window, grads, pending, sums, ALL_FULL, 1, 1)
        else:
            done, pending, sums = _step(parameters, window, grads, pending, sums, word, own, silu)
        if grad_x is not None:
            for t in tl.static_range(STEP):
                at = token + t - HISTORY
                start = aligned_start(grad_x, (row * length + at) * channels, ALIGNED)
                tl.store(start + channel, done[t], exists & (at >= first) & (at < own_end))
        history = window[STEP], window[STEP + 1], window[STEP + 2]

    if partial_sums is not None:
        for s in tl.static_range(_SUMS):
            offset = (tile.to(tl.int64) * _SUMS + s) * channels
            wanted = exists & (bias_stride >= 0) if s == _TAPS else exists
            tl.store(aligned_start(partial_sums, offset, ALIGNED) + channel, sums[s], wanted)


@triton.jit
def _step(
    parameters: tl.tuple,
    window: tl.tuple,
    upstream: tl.tuple,
    pending: tl.tuple,
    sums: tl.tuple,
    word: tl.tensor,
    own: tl.tensor,
    silu: tl.tensor,
) -> tl.tuple:
    """(the gradients of the window's first STEP inputs, those of its last so far, the sums)."""
    taps, bias = parameters
    word = tl.full((), word, tl.int32)
    done: tl.tuple = ()
    for t in tl.static_range(STEP):
        broken = reach_in(word, t) == BROKEN
        reach = tl.where(broken, 0, reach_in(word, t))
        grad = upstream[t].to(tl.float32)
        slope = silu_and_slope(window_sum(taps, bias, window, HISTORY + t, reach))[1]
        grad = tl.where(broken, nan(), tl.where(silu != 0, grad * slope, grad))
        by_lag = tl.zeros_like(grad), pending[2], pending[1], pending[0]
        added: tl.tuple = ()
        new_sums: tl.tuple = ()
        for lag in tl.static_range(_TAPS):
            added += (tl.where(lag <= reach, tl.fma(taps[lag], grad, by_lag[lag]), by_lag[lag]),)
            term = tl.fma(window[HISTORY + t - lag], grad, sums[lag])
            new_sums += (tl.where((lag <= reach) & (own != 0), term, sums[lag]),)
        new_sums += (tl.where((reach >= 0) & (own != 0), sums[_TAPS] + grad, sums[_TAPS]),)
        done += (added[HISTORY],)
        pending, sums = (added[2], added[1], added[0]), new_sums
    return done, pending, sums


@Kernel
def _fold(
    partial_sums: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    tiles: tl.int64,
    channels: tl.int64,
    width: tl.int32,
) -> None:
    """Grid: blocks of sums. Lane i adds the tiles i, i + FOLD_LANES and so on."""
    column = tl.program_id(0).to(tl.int64) * _FOLDED + tl.arange(0, _FOLDED)
    columns, lanes = _SUMS * channels, tl.zeros((_FOLDED, _FOLD_LANES), tl.float32)
    for first in range(0, tiles, 4 * _FOLD_LANES):
        for part in tl.static_range(4):
            tile = first + part * _FOLD_LANES + tl.arange(0, _FOLD_LANES)[None, :]
            inside = (column < columns)[:, None] & (tile < tiles)
            lanes += tl.load(partial_sums + tile * columns + column[:, None], inside, other=0)
    total, lag, channel = tree_sum(lanes), column // channels, column % channels
    if grad_weight is not None:
        tl.store(grad_weight + channel * width + width - 1 - lag, total, lag < width)
    if grad_bias is not None:
        tl.store(grad_bias + channel, total, lag == _TAPS)
