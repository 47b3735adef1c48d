"""Forward: one kernel for each sequence's first tokens and its state, and one for the others."""

import triton
import triton.language as tl

from samebits.core.layout import contiguous
from samebits.core.numerics.triton import nan
from samebits.core.triton import Kernel, aligned_start, row_and_tile, undisguised, whole_vectors
from samebits.linattn.conv import calls
from samebits.linattn.conv.calls import Convolve, Convolved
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
    HISTORY,
    PADDING,
    STEP,
    find_reaches,
    reach_in,
    sequence_arguments,
    sequence_at,
)

_HEAD_CHANNELS = tl.constexpr(256)
_TOKENS, _CHANNELS = tl.constexpr(32), tl.constexpr(512)  # of a tile


def convolve(call: Convolve, out: Convolved) -> None:
    if calls.finished_if_empty(call, out):
        return
    batch, length, channels = calls.sizes_of(call)
    tokens, parameters = token_arguments(x=call.x), parameter_arguments(call)
    if sequences := calls.sequence_count(call):
        channel_tiles = triton.cdiv(channels, _HEAD_CHANNELS.value)
        strides = (0, 0, 0) if call.state is None else call.state.stride()
        _heads(
            (sequences * channel_tiles,),
            x=tokens["x"],
            **parameters,
            **sequence_arguments(call),
            output=out.output,
            state=call.state,
            has_initial_state=contiguous(call.has_initial_state),
            **dict(zip(("slot_stride", "channel_stride", "column_stride"), strides, strict=True)),
            columns=0 if call.state is None else call.state.shape[2],
            channel_tiles=channel_tiles,
        )
    all_in_heads = length <= HISTORY.value and call.cu_seqlens is None and call.slots is None
    if length and not all_in_heads:
        reaches = find_reaches(call, HISTORY.value)
        channel_tiles = triton.cdiv(channels, _CHANNELS.value)
        token_tiles = triton.cdiv(length, _TOKENS.value)
        _tiles(
            (batch * token_tiles * channel_tiles,),
            **tokens,
            **parameters,
            output=out.output,
            reaches=reaches,
            words=reaches.shape[1],
            length=length,
            token_tiles=token_tiles,
            channel_tiles=channel_tiles,
        )


@Kernel
def _heads(
    x: Strided,
    weight: Strided,
    bias: tl.tensor,
    output: tl.tensor,
    cu_seqlens: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    has_initial_state: tl.tensor,
    bias_stride: tl.int64,
    slot_stride: tl.int64,
    channel_stride: tl.int64,
    column_stride: tl.int64,
    slot_count: tl.int64,
    columns: tl.int32,
    length: tl.int32,
    channels: tl.int32,
    width: tl.int32,
    silu: tl.int32,
    channel_tiles: tl.int32,
) -> None:
    """Grid: sequences x tiles of channels. Does HISTORY tokens, and replaces the state."""
    index, tile = row_and_tile(channel_tiles)
    channel = tile * _HEAD_CHANNELS + tl.arange(0, _HEAD_CHANNELS)
    start, end, slot, fault = sequence_at(cu_seqlens, slots, slot_count, length, index, index >= 0)
    exists, count = (channel < channels) & (fault == 0), end - start
    taps, biases = load_parameters(weight, bias, bias_stride, width, channel, channel < channels)
    row = index if cu_seqlens is None else 0
    token_stride = undisguised(x.inner_stride)
    tokens = x.data + row * undisguised(x.outer_stride) + start * token_stride + channel
    state_end, held = tokens, 0  # no column is held, so none is read
    if state is not None:
        state_end = state + slot * slot_stride + channel * channel_stride + columns * column_stride
        held = columns
        if has_initial_state is not None:
            held = tl.where(tl.load(has_initial_state + index), columns, 0)

    source = (tokens, token_stride, count, state_end, column_stride, held, exists)
    inputs: tl.tuple = ()
    newest: tl.tuple = ()
    for position in tl.static_range(-HISTORY, HISTORY):
        inputs += (_fetch(source, position),)
    for lag in tl.static_range(HISTORY + 1):
        newest += (_fetch(source, count - 1 - lag),)
    window = widened(inputs)
    for t in tl.static_range(HISTORY):
        if t < count:
            z = window_sum(taps, biases, window, HISTORY + t, width - 1)
            y = tl.where(silu != 0, silu_and_slope(z)[0], z)
            tl.store(output + (row * length + start + t) * channels + channel, y, exists)
    if state is not None:
        tl.debug_barrier()  # a channel's loads and stores may be in different threads
        for lag in tl.static_range(HISTORY + 1):
            tl.store(state_end - (lag + 1) * column_stride, newest[lag], exists & (lag < columns))


@triton.jit
def _fetch(source: tl.tuple, position: tl.tensor) -> tl.tensor:
    """Negative positions are in the state."""
    tokens, token_stride, count, state_end, column_stride, held, exists = source
    in_x = exists & (position >= 0) & (position < count)
    in_state = exists & (position < 0) & (position + held >= 0)
    from_x = tl.load(tokens + position * token_stride, in_x, other=0)
    return tl.where(in_x, from_x, tl.load(state_end + position * column_stride, in_state, other=0))


@Kernel
def _tiles(
    x: Strided,
    weight: Strided,
    bias: tl.tensor,
    output: tl.tensor,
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
    """Grid: rows x tiles of tokens x tiles of channels. Slides a window over the tile's tokens."""
    tile, channel_tile = tl.program_id(0) // channel_tiles, tl.program_id(0) % channel_tiles
    row, first = (tile // token_tiles).to(tl.int64), tile % token_tiles * _TOKENS
    end = tl.minimum(first + _TOKENS, length)
    channel = channel_tile * _CHANNELS + tl.arange(0, _CHANNELS)
    exists = channel < whole_vectors(channels, output, ALIGNED)
    history = load_tokens(x, row, first - HISTORY, end, channel, exists, HISTORY, ALIGNED)
    loaded = load_tokens(x, row, first, end, channel, exists, STEP, ALIGNED)
    reaches += row * words + first // STEP
    next_word = tl.load(reaches)
    taps, biases = load_parameters(weight, bias, bias_stride, width, channel, exists)
    history = widened(history)

    for token in range(first, end, STEP):
        window, word = history + widened(loaded), next_word
        loaded = load_tokens(x, row, token + STEP, end, channel, exists, STEP, ALIGNED)
        reaches += 1
        next_word = tl.load(reaches)
        offset = (row * length + token) * channels
        if (word == ALL_FULL) & (width > HISTORY) & (silu != 0):
            for t in tl.static_range(STEP):
                y = silu_and_slope(window_sum(taps, biases, window, HISTORY + t, HISTORY))[0]
                tl.store(aligned_start(output, offset + t * channels, ALIGNED) + channel, y, exists)
        else:
            for t in tl.static_range(STEP):
                reach = reach_in(word, t)
                z = window_sum(taps, biases, window, HISTORY + t, width - 1)
                y = tl.where(silu != 0, silu_and_slope(z)[0], z)
                y = tl.where(reach >= 0, y, tl.where(reach == PADDING, 0.0, nan()))
                own = exists & ((reach < 0) | (reach == HISTORY)) & (token + t < end)
                tl.store(aligned_start(output, offset + t * channels, ALIGNED) + channel, y, own)
        history = window[STEP], window[STEP + 1], window[STEP + 2]
