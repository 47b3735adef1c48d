"""The delta rule for the linear-attention layers of a transformers model."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samebits.core.patching import (
    Patch,
    PatchError,
    Site,
    call_through,
    child_sites,
    digest,
    has_user_hooks,
    install,
    known_digest,
    modules_of,
    patched_methods,
    unwrapped,
)
from samebits.linattn.integrations._convolution import convolve
from samebits.linattn.integrations._forget_gate import forget_gate_terms, is_softplus_gate
from samebits.linattn.integrations._packing import find_packing
from samebits.linattn.integrations._parents import parent_sites
from samebits.linattn.integrations._sequences import StateCacheLayer, Tokens, state_cache_layer
from samebits.linattn.integrations.engine import ENGINE, StateKeeper
from samebits.linattn.integrations.samples import KEYWORD, MaskAndPacking

__all__ = ["patch"]


def patch(model: nn.Module) -> Patch:
    """Makes a transformers model's linear-attention layers run samebits' kernels.

    It replaces the convolution, the gates and the delta rule in Qwen3-Next, Qwen3.5, Kimi Linear
    or OLMo hybrid. Given the same projections, they then return the same bits in `generate` as in
    training, and samples that are packed in one row don't see each other. The model's other layers
    stay as they are: `samebits.models.patch` makes a whole model exact.

    Args:
        model: a model, or any part of one.

    Returns:
        A handle, whose `undo()` brings the model's own code back.

    Raises:
        PatchError: if the model has no such layer, or one whose code the patch doesn't know.
    """
    return install(_sites(model), wanted=f"delta-rule layer in {type(model).__name__}")


class _Call(NamedTuple):
    """What a layer's forward was given, besides its tokens."""

    cache: Any
    mask: Tensor | None
    offsets: Tensor | None  # of packed samples
    source: str  # the module that defines the layer
    whole_model: bool
    engine: StateKeeper | None


def _forward(
    layer: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | MaskAndPacking | None = None,
    *,
    family: Callable[[Any, Tensor, _Call], Tensor],
    source: str,
    whole_model: bool = False,
    **keywords: Any,
) -> Tensor:
    """samebits-models passes `whole_model`, for two things that change the model a little.

    All padding is then skipped, where otherwise only that before a sequence is. And the gate's
    parameters are rounded to the tokens' type, so that float32 masters equal their 16-bit copy.
    """
    cache = keywords.pop("cache_params", cache)  # its name in older versions
    mask, packing = attention_mask, keywords.get(KEYWORD, (None, None))[1]
    if isinstance(mask, MaskAndPacking):
        mask, packing = mask
    if packing is None:
        packing = find_packing((len(hidden_states), hidden_states.shape[1]), mask, keywords)
    if packing.length != hidden_states.shape[1]:
        raise ValueError(
            f"sequence parallelism isn't supported: the model was given rows of {packing.length} "
            f"tokens, and this layer {hidden_states.shape[1]}"
        )
    if mask is not None:
        mask = mask != 0
        hidden_states = hidden_states * mask[..., None]
    offsets = None if packing.offsets is None else packing.offsets.to(hidden_states.device)
    call = _Call(cache, mask, offsets, source, whole_model, keywords.get(ENGINE))
    return family(layer, hidden_states, call)


def _attend(
    layer: Any,
    call: _Call,
    rule: str,
    qkv: Tensor,
    gates: tuple[Tensor, Tensor],
    head_dims: tuple[int, int],
    **options: Any,
) -> Tensor:
    """From the projections to the rule's output."""
    length, (key_dim, value_dim) = qkv.shape[1], head_dims
    history = None if call.cache is None else state_cache_layer(call.cache, layer.layer_idx)
    if history is not None:
        history.begin_call(packed=call.offsets is not None)
        if call.offsets is None:
            qkv = history.after_history(qkv, layer.conv_kernel_size)
    if call.engine is not None:
        qkv = call.engine.convolution(layer, qkv, layer.conv1d.weight.squeeze(1).to(qkv.dtype))
    elif call.whole_model and call.mask is not None and call.offsets is None:
        qkv = _convolve_real_tokens(layer, call.source, qkv, call.mask, history)
    else:
        qkv = convolve(layer, call.source, qkv, call.offsets)
    qkv = qkv[:, -length:].contiguous()
    if call.whole_model and "A_log" in options:
        options |= {name: options[name].to(qkv.dtype) for name in ("A_log", "dt_bias")}

    value_width = gates[1].shape[-1] * value_dim
    key_width = (qkv.shape[-1] - value_width) // 2
    q, k, v = qkv.split([key_width, key_width, value_width], -1)
    heads = (x.unflatten(-1, (-1, dim)) for x, dim in ((q, key_dim), (k, key_dim), (v, value_dim)))
    options |= {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    tokens = Tokens(rule, (*heads, *gates), call.mask, options, call.whole_model)
    if call.engine is not None:
        return call.engine.delta_rule(layer, rule, tokens.inputs, options)
    if call.offsets is not None:
        return tokens.attend_packed(call.offsets)
    return tokens.attend() if history is None else history.attend(tokens)


def _convolve_real_tokens(
    layer: Any, source: str, qkv: Tensor, mask: Tensor, history: StateCacheLayer | None
) -> Tensor:
    """Moves the padding, which is zeros, before each row's history and real tokens."""
    real = torch.nn.functional.pad(mask, (qkv.shape[1] - mask.shape[1], 0), value=True)
    order = real.to(torch.int8).argsort(dim=1, stable=True)
    rows = torch.arange(len(qkv), device=qkv.device)[:, None]
    qkv = qkv[rows, order]
    if history is not None:
        history.replace_history(qkv)
    return convolve(layer, source, qkv)[rows, order.argsort(1)]


def _gdn(layer: Any, call: _Call, qkv: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    options |= _fused_gate(layer.A_log, layer.dt_bias)
    return _attend(layer, call, "gdn", qkv, (a, b), (layer.head_k_dim, layer.head_v_dim), **options)


def _fused_gate(A_log: Tensor, dt_bias: Tensor) -> dict[str, Any]:
    return {"use_gate_in_kernel": True, "A_log": A_log.flatten(), "dt_bias": dt_bias}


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


def _kimi_linear(layer: Any, x: Tensor, call: _Call) -> Tensor:
    dim, options = layer.head_dim, {}
    if has_user_hooks(layer.forget_gate):
        g = layer.forget_gate(x)
    else:
        a, A_log, dt_bias = call_through(layer.forget_gate, forget_gate_terms, x)
        g, options = a.unflatten(-1, (-1, dim)), _fused_gate(A_log, dt_bias)
    gates = g, layer.b_proj(x)
    output = _attend(layer, call, "kda", _joined_qkv(layer, x), gates, (dim, dim), **options)
    return layer.o_proj(_gated(layer.o_norm, output, layer.g_b_proj(layer.g_a_proj(x))))


# The digests of each family's forward. Models that share code share a digest.
_VERSIONS = {
    _qwen3_5: (
        "89c051583042 972cfb6e02ae a64e116ba09f c19900ec3610 bdeb5c0b3b8a "  # 5.5 to 5.15
        "4d299fd1d1c2 703ebb18f316 1b61c3420b36 41a0d8b95e9d ad659e0c2b0e 9af51c4e4c7b "
        "3a64bb82ffbc"  # verl 0.9 puts its own in the class
    ),
    _qwen3_next: (
        "48e7cd1a766b ad5d47e4faa3 fa4647fdbb6b 86af27b9a3fa "  # 5.5 to 5.14
        "fbb91f4da7e2 00b69eebea5f 2c2dbfe9ef75 31368bd46412 9649d4ba7741 c56ab14f0617"
    ),
    # From 5.15 on: until then it had three convolutions, and a cache class of its own.
    _olmo_hybrid: "e297bcc16325 060602f37a6f e136032d10bd cb6fdf972769 cce8e4954a45 76fd2dc129a9",
    _kimi_linear: "a805bd58fb6e 1ac4f439893d 6f3a4edde4cd f234e161587a 689fcc61de34",
}
_FAMILIES = {each: family for family, digests in _VERSIONS.items() for each in digests.split()}
_LAYER_NAME = re.compile("DeltaNet|DeltaAttention")


def is_patched_layer(module: nn.Module) -> bool:
    """Whether it is a delta-rule layer that runs this patch, and so takes `whole_model`."""
    forward = patched_methods(module).get("forward")
    return forward is not None and forward.active and forward.function is _forward


def _family(name: str, cls: Any) -> Callable[[Any, Tensor, _Call], Tensor]:
    # transformers 5.13 to 5.15 hide the forward in a decorator's closure.
    hidden = inspect.getclosurevars(inspect.unwrap(cls.forward)).nonlocals.get("forward_func")
    return _FAMILIES.get(digest(hidden)) or _FAMILIES[known_digest(name, cls, "forward", _FAMILIES)]


def _sites(model: nn.Module) -> Iterator[Site]:
    module: Any
    for prefix, module in modules_of(model):
        name, cls = f"{prefix}forward", type(module)
        if not any(_LAYER_NAME.search(base.__name__) for base in cls.__mro__):
            continue
        family = _family(name, cls)
        if family is _kimi_linear:
            for gate in unwrapped(module.forget_gate):
                if not is_softplus_gate(gate, module.num_heads, module.head_dim):
                    raise PatchError(
                        f"{prefix}forget_gate has an unknown layout: it doesn't compute "
                        "-exp(A_log) * softplus(f_b_proj(f_a_proj(x)) + dt_bias)"
                    )
            yield from child_sites(f"{prefix}forget_gate.", module.forget_gate)
        if any(conv1d.bias is not None for conv1d in unwrapped(module.conv1d)):
            # Padding would write to the state.
            raise PatchError(f"{prefix}conv1d has an unknown layout: it has a bias")
        source = next(base for base in cls.__mro__ if "forward" in vars(base)).__module__
        yield Site(name, module, "forward", _forward, {"family": family, "source": source})
        yield from child_sites(f"{prefix}conv1d.", module.conv1d)
        yield from parent_sites(model, prefix)
