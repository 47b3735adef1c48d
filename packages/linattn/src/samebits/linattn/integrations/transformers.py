"""The delta rule for the linear-attention layers of a transformers model."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import force_accelerate_hooks

from samebits.core.patching import Patch, PatchError, Site, install, known_digest, modules_of
from samebits.linattn.integrations._sequences import Tokens, state_cache_layer

__all__ = ["patch"]


def patch(model: nn.Module) -> Patch:
    """Replaces the gates and the rule in Qwen3-Next, Qwen3.5, Kimi Linear or OLMo hybrid.

    `generate` then keeps each layer's states in a `StateCache`.

    Args:
        model: a model, or any part of one.
    """
    return install(_sites(model), wanted=f"delta-rule layer in {type(model).__name__}")


class _Call(NamedTuple):
    """What a layer's forward was given, besides its tokens."""

    cache: Any
    mask: Tensor | None
    keywords: dict[str, Any]
    convolve: Callable[..., Tensor]


@force_accelerate_hooks("conv1d")  # its weight is read without calling it
def _forward(
    layer: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    *,
    family: Callable[[Any, Tensor, _Call], Tensor],
    source: str,
    **keywords: Any,
) -> Tensor:
    cache = keywords.pop("cache_params", cache)  # its name in older versions
    if attention_mask is not None:
        attention_mask = attention_mask != 0
        hidden_states = hidden_states * attention_mask[..., None]
    convolve = sys.modules[source].causal_conv1d_fn
    return family(layer, hidden_states, _Call(cache, attention_mask, keywords, convolve))


def _attend(
    layer: Any,
    call: _Call,
    rule: str,
    qkv: Tensor,
    gates: tuple[Tensor, Tensor],
    head_dims: tuple[int, int],
    decay: Any,
    **options: Any,
) -> Tensor:
    """From the projections to the rule's output. `decay` is the module with A_log and dt_bias."""
    length, (key_dim, value_dim) = qkv.shape[1], head_dims
    history = None if call.cache is None else state_cache_layer(call.cache, layer.layer_idx)

    # Decode takes the convolution that training does, and not its single-token twin.
    weight, channels = layer.conv1d.weight.squeeze(1), qkv.mT
    if history is not None:
        channels = history.update_conv_state(channels, conv_kernel_size=weight.shape[-1])
    channels = call.convolve(channels, weight, None, activation=layer.activation, **call.keywords)
    qkv = (channels if history is None else channels[..., -length:]).mT.contiguous()

    value_width = gates[1].shape[-1] * value_dim
    key_width = (qkv.shape[-1] - value_width) // 2
    q, k, v = qkv.split([key_width, key_width, value_width], -1)
    heads = (x.unflatten(-1, (-1, dim)) for x, dim in ((q, key_dim), (k, key_dim), (v, value_dim)))
    options |= {
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "A_log": decay.A_log.flatten(),
        "dt_bias": decay.dt_bias,
    }
    mask = call.mask
    if (offsets := call.keywords.get("cu_seq_lens_q", call.keywords.get("cu_seqlens"))) is not None:
        options["cu_seqlens"], mask = offsets, None
    tokens = Tokens(rule, (*heads, *gates), mask, options)
    return tokens.attend() if history is None else history.attend(tokens)


def _gdn(layer: Any, call: _Call, qkv: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    head_dims = layer.head_k_dim, layer.head_v_dim
    return _attend(layer, call, "gdn", qkv, (a, b), head_dims, layer, **options)


def _gated(norm: nn.Module, output: Tensor, gate: Tensor) -> Tensor:
    rows = output.flatten(0, -2)
    return norm(rows, gate.reshape(rows.shape)).reshape(*output.shape[:2], -1)


def _joined_qkv(layer: Any, x: Tensor) -> Tensor:
    return torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], -1)


def _qwen3_5(layer: Any, x: Tensor, call: _Call) -> Tensor:
    output = _gdn(layer, call, layer.in_proj_qkv(x), layer.in_proj_a(x), layer.in_proj_b(x))
    return layer.out_proj(_gated(layer.norm, output, layer.in_proj_z(x)))


def _qwen3_next(layer: Any, x: Tensor, call: _Call) -> Tensor:
    *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    output = _gdn(layer, call, torch.cat([part.flatten(2) for part in qkv], -1), a, b)
    return layer.out_proj(_gated(layer.norm, output, z))


def _olmo_hybrid(layer: Any, x: Tensor, call: _Call) -> Tensor:
    qkv, a, b = _joined_qkv(layer, x), layer.a_proj(x), layer.b_proj(x)
    output = _gdn(layer, call, qkv, a, b, allow_neg_eigval=layer.allow_neg_eigval)
    return layer.o_proj(_gated(layer.o_norm, output, layer.g_proj(x)))


@force_accelerate_hooks("forget_gate")
def _kimi_linear(layer: Any, x: Tensor, call: _Call) -> Tensor:
    decay, dim = layer.forget_gate, layer.head_dim
    gates = decay.f_b_proj(decay.f_a_proj(x)).unflatten(-1, (-1, dim)), layer.b_proj(x)
    output = _attend(layer, call, "kda", _joined_qkv(layer, x), gates, (dim, dim), decay)
    return layer.o_proj(_gated(layer.o_norm, output, layer.g_b_proj(layer.g_a_proj(x))))


# The digests of each family's forward, from 5.17 on. Models that share code share a digest.
_VERSIONS = {
    _qwen3_5: "4d299fd1d1c2 703ebb18f316 1b61c3420b36 41a0d8b95e9d ad659e0c2b0e 9af51c4e4c7b",
    _qwen3_next: "fbb91f4da7e2 00b69eebea5f 2c2dbfe9ef75 31368bd46412 9649d4ba7741 c56ab14f0617",
    _olmo_hybrid: "e297bcc16325 060602f37a6f e136032d10bd cb6fdf972769 cce8e4954a45 76fd2dc129a9",
    _kimi_linear: "a805bd58fb6e 1ac4f439893d 6f3a4edde4cd f234e161587a 689fcc61de34",
}
_FAMILIES = {digest: family for family, digests in _VERSIONS.items() for digest in digests.split()}
_FORGET_GATES = ("5e96be2002fd",)
_LAYER_NAME = re.compile("DeltaNet|DeltaAttention")


def _sites(model: nn.Module) -> Iterator[Site]:
    for prefix, module in modules_of(model):
        name, cls = f"{prefix}forward", type(module)
        if not any(_LAYER_NAME.search(base.__name__) for base in cls.__mro__):
            continue
        family = _FAMILIES[known_digest(name, cls, "forward", _FAMILIES)]
        if family is _kimi_linear:
            gate = f"{prefix}forget_gate.forward"
            known_digest(gate, type(module.forget_gate), "forward", _FORGET_GATES)
        if getattr(module.conv1d, "bias", None) is not None:  # padding would write to the state
            raise PatchError(f"{prefix}conv1d has an unknown layout: it has a bias")
        options = {"family": family, "source": inspect.unwrap(cls.forward).__module__}
        yield Site(name, module, "forward", _forward, options)
