"""A layer's short causal convolution, over padded rows, packed samples or a cache's history."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.core.arguments import FLOATS
from samebits.core.patching import call_through
from samebits.linattn.conv import causal_conv1d
from samebits.linattn.conv.contract import MOST_TAPS
from samebits.linattn.integrations._packing import sample_of_each_token


def convolve(layer: Any, source: str, tokens: Tensor, offsets: Tensor | None = None) -> Tensor:
    """`[B, T, C]` in and out. `offsets` index the flattened rows. `source` is a module's name."""
    covered = 2 <= layer.conv_kernel_size <= MOST_TAPS and layer.activation in ("silu", "swish")
    if covered and tokens.dtype in FLOATS:
        return call_through(layer.conv1d, _with_our_kernel, tokens.mT, offsets).mT
    if offsets is None:
        return _as_the_model_does(layer, source, tokens)
    return _with_gaps(layer, source, tokens, offsets)


def _with_our_kernel(conv1d: Any, channels: Tensor, offsets: Tensor | None) -> Tensor:
    """Channels come before tokens, as the module's hooks expect."""
    tokens = channels.mT if offsets is None else channels.mT.flatten(0, 1)
    weight = conv1d.weight.squeeze(1).to(tokens.dtype)  # so float32 masters equal their 16-bit copy
    return causal_conv1d(tokens, weight, cu_seqlens=offsets).view(channels.mT.shape).mT


def _as_the_model_does(layer: Any, source: str, tokens: Tensor) -> Tensor:
    """Decode takes the function that trains too, since its single-token twin has other bits."""
    # Before transformers 5.15 it is None without causal-conv1d.
    function = sys.modules[source].causal_conv1d_fn or _in_pytorch
    return call_through(layer.conv1d, _with_weight, tokens.mT, function, layer.activation).mT


def _with_gaps(layer: Any, source: str, tokens: Tensor, offsets: Tensor) -> Tensor:
    """Puts zeros between the samples, so that the model's function needn't know of packing."""
    rows, gap = tokens.flatten(0, 1), layer.conv_kernel_size - 1
    places = torch.arange(len(rows), device=rows.device)
    places = places + gap * sample_of_each_token(offsets, len(rows))
    spaced = rows.new_zeros(len(rows) + gap * (len(offsets) - 2), rows.shape[1])
    convolved = _as_the_model_does(layer, source, spaced.index_copy_(0, places, rows)[None])
    return convolved[0].index_select(0, places).view(tokens.shape)


def _with_weight(
    conv1d: Any, channels: Tensor, function: Callable[..., Tensor], activation: str
) -> Tensor:
    return function(channels, conv1d.weight.squeeze(1), None, activation=activation)


def _in_pytorch(channels: Tensor, weight: Tensor, bias: None, activation: str) -> Tensor:
    """Those versions' own fallback applies SiLU, whatever the activation."""
    count, width = weight.shape
    convolved = functional.conv1d(channels, weight[:, None], bias, padding=width - 1, groups=count)
    return functional.silu(convolved[..., : channels.shape[-1]])
