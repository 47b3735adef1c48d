"""What each family's attention processor computes, on our `attention` and `rope`.

Each function stands for an attention module's forward, and has its parameters. As there, keywords
that are meant for another processor are ignored.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.attention import attention, rope

_WAN_TEXT_TOKENS = 512  # in an image-to-video model, the image's tokens come before these
NOT_RIGHT_PADDED = (
    "encoder_hidden_states_mask has padding before a real token. Qwen-Image numbers a prompt's "
    "tokens by their columns, so the result would depend on that padding: pad on the right"
)


def qwen_image(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    *,
    encoder_hidden_states_mask: Tensor | None = None,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    **ignored: Any,
) -> tuple[Tensor, Tensor]:
    """The text follows the image here, so that its padding is at the end of the keys."""
    _refuse_mask(attention_mask)
    lengths = [hidden_states.shape[1], encoder_hidden_states.shape[1]]
    q, k, v = _joined(_own_heads(attn, hidden_states), _added_heads(attn, encoder_hidden_states))
    if image_rotary_emb is not None:
        cos, sin = torch.cat([torch.view_as_real(x).movedim(-1, 0) for x in image_rotary_emb], 1)
        q, k = (rope(x, cos, sin, interleaved=True) for x in (q, k))
    key_range = None
    if (mask := encoder_hidden_states_mask) is not None:
        # A whole model has raised by now. This is for a block that is called by itself.
        torch._assert_async(~has_inner_padding(mask), NOT_RIGHT_PADDED)
        key_range = functional.pad(mask.count_nonzero(1)[:, None] + lengths[0], (1, 0))
    image, text = _attend(q, k, v, key_range).split(lengths, 1)
    return _project_out(attn, image), attn.to_add_out(text)


def has_inner_padding(mask: Tensor) -> Tensor:
    real = mask.bool()
    return (real[:, 1:] > real[:, :-1]).any()


def flux(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    **ignored: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    _refuse_mask(attention_mask)
    q, k, v = _own_heads(attn, hidden_states, is_fused=attn.fused_projections)
    if encoder_hidden_states is not None:
        added = _added_heads(attn, encoder_hidden_states, is_fused=attn.fused_projections)
        q, k, v = _joined(added, (q, k, v))
    if image_rotary_emb is not None:
        cos, sin = (x[:, ::2].to(q.device).contiguous() for x in image_rotary_emb)
        q, k = (rope(x, cos, sin, interleaved=True) for x in (q, k))
    attended = _attend(q, k, v)
    if encoder_hidden_states is None:
        return attended
    text, image = attended.split([encoder_hidden_states.shape[1], hidden_states.shape[1]], 1)
    return _project_out(attn, image), attn.to_add_out(text)


def sd3(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **ignored: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    _refuse_mask(attention_mask)
    own = _own_heads(attn, hidden_states)
    if encoder_hidden_states is None:
        return _project_out(attn, _attend(*own))
    q, k, v = _joined(own, _added_heads(attn, encoder_hidden_states))
    lengths = [hidden_states.shape[1], encoder_hidden_states.shape[1]]
    image, text = _attend(q, k, v).split(lengths, 1)
    return _project_out(attn, image), text if attn.context_pre_only else attn.to_add_out(text)


def minimax_h3(
    attn: Any,
    hidden_states: Tensor,
    rotary_emb: tuple[Tensor, Tensor] | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    _refuse_mask(attention_mask)
    q, k, v = _own_heads(attn, hidden_states, is_fused=attn.fused_projections)
    if rotary_emb is not None:
        cos, sin = (x[:, : x.shape[1] // 2] for x in rotary_emb)
        q, k = (rope(x, cos, sin) for x in (q, k))
    return _project_out(attn, _attend(q, k, v))


def wan(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    rotary_emb: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Its norms span all the heads."""
    _refuse_mask(attention_mask)
    context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
    context, image = context.expand(hidden_states.shape[0], -1, -1), None  # samples may share it
    if attn.add_k_proj is not None:
        start = context.shape[1] - _WAN_TEXT_TOKENS
        image, context = context[:, :start], context[:, start:]
    if not attn.fused_projections:
        q, k, v = attn.to_q(hidden_states), attn.to_k(context), attn.to_v(context)
    elif attn.is_cross_attention:
        q, (k, v) = attn.to_q(hidden_states), attn.to_kv(context).chunk(2, -1)
    else:
        q, k, v = attn.to_qkv(hidden_states).chunk(3, -1)
    q, k, v = (_by_head(attn, x) for x in (attn.norm_q(q), attn.norm_k(k), v))
    if rotary_emb is not None:
        cos, sin = (x[:, :, 0, ::2].contiguous() for x in rotary_emb)
        q, k = (rope(x, cos, sin, interleaved=True) for x in (q, k))
    attended = _attend(q, k, v)
    if image is not None:
        if attn.fused_projections:
            k, v = attn.to_added_kv(image).chunk(2, -1)
        else:
            k, v = attn.add_k_proj(image), attn.add_v_proj(image)
        attended = attended + _attend(q, _by_head(attn, attn.norm_added_k(k)), _by_head(attn, v))
    return _project_out(attn, attended)


_Heads = tuple[Tensor, Tensor, Tensor]  # q, k and v, each [B, T, H, D]


def _own_heads(attn: Any, x: Tensor, *, is_fused: bool = False) -> _Heads:
    qkv = attn.to_qkv(x).chunk(3, -1) if is_fused else (attn.to_q(x), attn.to_k(x), attn.to_v(x))
    return _normalised(attn, qkv, attn.norm_q, attn.norm_k)


def _added_heads(attn: Any, x: Tensor, *, is_fused: bool = False) -> _Heads:
    if is_fused:
        qkv = attn.to_added_qkv(x).chunk(3, -1)
    else:
        qkv = attn.add_q_proj(x), attn.add_k_proj(x), attn.add_v_proj(x)
    return _normalised(attn, qkv, attn.norm_added_q, attn.norm_added_k)


def _normalised(attn: Any, qkv: Any, norm_q: Any, norm_k: Any) -> _Heads:
    q, k, v = (_by_head(attn, x) for x in qkv)
    return q if norm_q is None else norm_q(q), k if norm_k is None else norm_k(k), v


def _by_head(attn: Any, x: Tensor) -> Tensor:
    return x.unflatten(-1, (attn.heads, -1))


def _joined(first: _Heads, second: _Heads) -> list[Tensor]:
    return [torch.cat(pair, 1) for pair in zip(first, second, strict=True)]


def _attend(q: Tensor, k: Tensor, v: Tensor, key_range: Tensor | None = None) -> Tensor:
    return attention(q, k, v, causal=False, key_range=key_range).flatten(2)


def _project_out(attn: Any, x: Tensor) -> Tensor:
    for layer in attn.to_out:  # the projection, and dropout
        x = layer(x)
    return x


def _refuse_mask(attention_mask: Tensor | None) -> None:
    if attention_mask is not None:
        raise ValueError(
            "attention_mask must be None, since a patched model's attention has no arbitrary mask; "
            f"got one of shape {list(attention_mask.shape)}"
        )
