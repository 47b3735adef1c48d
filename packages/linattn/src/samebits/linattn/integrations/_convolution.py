"""A layer's short causal convolution, over padded rows, packed samples or a cache's history."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.core.patching import call_through
from samebits.linattn.integrations._packing import sample_of_each_token


def convolve(layer: Any, source: str, tokens: Tensor) -> Tensor:
    """`[B, T, C]` in and out, with the function that module `source` trains with.

    Decode takes it too, and not its single-token twin, which has other bits.
    """
    # Before transformers 5.15 it is None without causal-conv1d.
    function = sys.modules[source].causal_conv1d_fn or _in_pytorch
    return call_through(layer.conv1d, _with_weight, tokens.mT, function, layer.activation).mT


def convolve_packed(layer: Any, source: str, tokens: Tensor, offsets: Tensor) -> Tensor:
    """Puts zeros between the samples, as many as a sample alone has before it.

    So each gets the arithmetic that it would alone, and no kernel has to know of packing.
    """
    rows, gap = tokens.flatten(0, 1), layer.conv_kernel_size - 1
    places = torch.arange(len(rows), device=rows.device)
    places = places + gap * sample_of_each_token(offsets, len(rows))
    spaced = rows.new_zeros(len(rows) + gap * (len(offsets) - 2), rows.shape[1])
    convolved = convolve(layer, source, spaced.index_copy_(0, places, rows)[None])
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
