"""A program's channels: their tokens, their taps, and the sum over a window of tokens."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.core.layout import VECTOR_BYTES
from samebits.core.numerics.triton import LOWEST_SIGMOID_ARGUMENT, max_nan, times_sigmoid
from samebits.core.triton import aligned_start, disguised, undisguised
from samebits.linattn.conv.calls import Call, token_strides
from samebits.linattn.conv.triton.sequences import HISTORY


class Strided(NamedTuple):
    """A tensor and two of its strides, as one kernel argument."""

    data: Any
    outer_stride: Any
    inner_stride: Any


def token_arguments(**tensors: Tensor) -> dict[str, Any]:
    """ALIGNED says that all can be read in vectors."""
    arguments: dict[str, Any] = {"ALIGNED": True}
    for name, tensor in tensors.items():
        data, batch_stride, token_stride = token_strides(tensor)
        steps = (batch_stride | token_stride | data.shape[-1]) * data.itemsize
        arguments["ALIGNED"] &= (data.data_ptr() | steps) % VECTOR_BYTES == 0
        arguments[name] = Strided(data, disguised(batch_stride), disguised(token_stride))
    return arguments


def parameter_arguments(call: Call) -> dict[str, Any]:
    """Without a bias, the weight stands in unread, so that one kernel serves both."""
    bias = call.weight if call.bias is None else call.bias
    return {
        "weight": Strided(call.weight, *map(disguised, call.weight.stride())),
        "bias": bias,
        "bias_stride": -1 if call.bias is None else bias.stride(0),
        "channels": call.weight.shape[0],
        "width": call.weight.shape[1],
        "silu": int(call.silu),
    }


@triton.jit
def load_parameters(
    weight: Strided,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    width: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
) -> tl.tuple:
    """The taps by lag, where lag 0 is the token's own, and the bias."""
    starts = weight.data + channel * undisguised(weight.outer_stride)
    taps: tl.tuple = ()
    for lag in tl.static_range(HISTORY + 1):
        column = tl.maximum(width - 1 - lag, 0) * undisguised(weight.inner_stride)
        taps += (tl.load(starts + column, exists, other=0).to(tl.float32),)
    biases = tl.load(bias + channel * bias_stride, exists & (bias_stride >= 0), other=0)
    return taps, biases.to(tl.float32)


@triton.jit
def load_tokens(
    tokens: Strided,
    row: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    COUNT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """A tuple of tokens, in their stored type. Those outside `[0, end)` are unspecified."""
    loaded: tl.tuple = ()
    stride = undisguised(tokens.inner_stride)
    offset = row * undisguised(tokens.outer_stride) + first * stride
    for i in tl.static_range(COUNT):
        start = aligned_start(tokens.data, offset + i * stride, ALIGNED)
        inside = tl.cast(first + i, tl.uint32) < end.to(tl.uint32)
        loaded += (tl.load(start + channel, exists & inside),)
    return loaded


@triton.jit
def widened(tokens: tl.tuple) -> tl.tuple:
    floats: tl.tuple = ()
    for i in tl.static_range(len(tokens)):
        floats += (tokens[i].to(tl.float32),)
    return floats


@triton.jit
def window_sum(
    taps: tl.tuple, bias: tl.tensor, window: tl.tuple, NOW: tl.constexpr, reach: tl.tensor
) -> tl.tensor:
    """The bias and the terms up to lag `reach`, oldest first. The token is `window[NOW]`."""
    total = bias
    for lag in tl.static_range(HISTORY, -1, -1):
        total = tl.where(lag <= reach, tl.fma(taps[lag], window[NOW - lag], total), total)
    return total


@triton.jit
def silu_and_slope(z: tl.tensor) -> tl.tuple:
    z = max_nan(z, LOWEST_SIGMOID_ARGUMENT)
    return times_sigmoid(z, z)
