"""Recognises diffusers' norms and modulations by what they compute."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samebits.adaln.integrations._stream import kind_of, per_token, plain_modulate
from samebits.core.patching import computes

_SAMPLES, _TOKENS, _WIDTH = 64, 2, 24  # of the probe
_X = (_SAMPLES, _TOKENS, _WIDTH)


def is_plain_norm(norm: Any) -> bool:
    """Whether it is the norm that the kernels compute from its `weight` and `eps`."""
    shape = getattr(norm, "normalized_shape", None) or getattr(norm, "dim", (_WIDTH,))
    if not hasattr(norm, "weight") or getattr(norm, "eps", None) is None or len(shape) != 1:
        return False

    def plain(twin: Any, x: Tensor) -> Tensor:
        function = nn.functional.layer_norm if kind_of(norm) == "layer" else nn.functional.rms_norm
        return function(x, shape, twin.weight, eps=twin.eps)

    parameters = {} if norm.weight is None else {"weight": tuple(shape)}
    return computes(norm, plain, [(_SAMPLES, 1, *shape)], parameters=parameters)


def is_modulated_norm(layer: Any, function: Callable[..., Any], tables: int) -> bool:
    """Whether its forward is `function`, whose linear layer gives this many tables."""
    theirs = list(inspect.signature(type(layer).forward).parameters)[1:]
    if theirs != list(inspect.signature(function).parameters)[1:-1]:
        return False
    embedding = (_SAMPLES, _WIDTH)
    stubs = {"norm": _X, "linear": (_SAMPLES, tables * _WIDTH)}
    if getattr(layer, "emb", None) is not None:
        stubs["emb"] = embedding
    if hasattr(layer, "silu"):  # the replacement calls it too
        stubs["silu"] = embedding
    others = {"timestep_indices": torch.tensor([5, 2], device="cpu"), "hidden_dtype": torch.float32}
    inputs = [_X, *(others.get(name, embedding) for name in theirs[1:])]
    return computes(layer, partial(function, fused=False), inputs, stubs=stubs)


def modulates_as_qwen_image(block: nn.Module) -> bool:
    def modulate(_: Any, x: Tensor, tables: Tensor, index: Tensor | None) -> tuple[Tensor, Tensor]:
        shift, scale, gate = tables.chunk(3, -1)
        rows = None if index is None else index * _SAMPLES + torch.arange(_SAMPLES)[:, None]
        return plain_modulate(x, scale, shift, rows), per_token(gate, rows)

    index = torch.tensor([[0, 1], [1, 1]], device="cpu").repeat(_SAMPLES // 2, 1)
    cases = [_X, (_SAMPLES, 3 * _WIDTH), None], [_X, (2 * _SAMPLES, 3 * _WIDTH), index]
    return all(computes(block, modulate, inputs, method="_modulate") for inputs in cases)
