"""What patched diffusers modules run. Parameters have the names that diffusers gives them."""

from typing import Any

import torch
from torch import Tensor, nn

from samebits.adaln.integrations._stream import Stream


def _saturated(x: Tensor) -> Tensor:
    largest = torch.finfo(torch.float16).max
    return x.clamp(-largest, largest) if x.dtype is torch.float16 else x


def qwen_image(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    rows, half = None, temb.shape[0] // 2
    if modulate_index is not None:  # the second half of temb is for the conditioning images
        first = torch.arange(half, dtype=torch.int32, device=temb.device)[:, None]
        rows = torch.where(modulate_index == 0, first, first + half)
    image, text = Stream(hidden_states, options, rows), Stream(encoder_hidden_states, options)
    image_tables = block.img_mod(temb).chunk(6, -1)
    text_tables = block.txt_mod(temb[:half] if block.zero_cond_t else temb).chunk(6, -1)

    def finish(stream: Stream, tables: Any, attended: Tensor, norm: Any, mlp: Any) -> Tensor:
        _, _, attention_gate, shift, scale, gate = tables
        y = stream.add_and_read(attended, attention_gate, norm, scale, shift)
        return _saturated(stream.add(mlp(y), gate))

    attended = block.attn(
        hidden_states=image.read(block.img_norm1, image_tables[1], image_tables[0]),
        encoder_hidden_states=text.read(block.txt_norm1, text_tables[1], text_tables[0]),
        encoder_hidden_states_mask=encoder_hidden_states_mask,
        image_rotary_emb=image_rotary_emb,
        **joint_attention_kwargs or {},
    )
    image_out = finish(image, image_tables, attended[0], block.img_norm2, block.img_mlp)
    return finish(text, text_tables, attended[1], block.txt_norm2, block.txt_mlp), image_out


def minimax_h3(
    block: Any,
    hidden_states: Tensor,
    temb: Tensor,
    adaln_indices: Tensor,
    rotary_emb: Any,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = block.adaln_proj(temb)
    stream = Stream(hidden_states, options, adaln_indices)
    attended = block.attn(stream.read(block.norm1, scale, shift), rotary_emb, attention_mask)
    y = stream.add_and_read(attended, gate, block.norm2, mlp_scale, mlp_shift)
    return stream.add(block.ff(y), mlp_gate)


def minimax_h3_out(
    layer: Any, hidden_states: Tensor, temb: Tensor, timestep_indices: Tensor, **options: Any
) -> Tensor:
    from diffusers.models.modeling_utils import get_parameter_dtype

    activated = nn.functional.silu(temb).to(get_parameter_dtype(layer.linear))
    shift, scale = layer.linear(activated).chunk(2, -1)
    return Stream(hidden_states, options, timestep_indices).read(layer.norm, scale, shift)


def flux(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    def finish(x: Tensor, tables: Any, attended: Tensor, norm: Any, mlp: Any) -> Tensor:
        stream, (attention_gate, shift, scale, gate) = Stream(x, options), tables
        y = stream.add_and_read(attended, attention_gate, norm, scale, shift)
        return stream.add(mlp(y), gate)

    image, *image_tables = block.norm1(hidden_states, emb=temb)
    text, *text_tables = block.norm1_context(encoder_hidden_states, emb=temb)
    image, text, *from_ip_adapter = block.attn(
        hidden_states=image,
        encoder_hidden_states=text,
        image_rotary_emb=image_rotary_emb,
        **joint_attention_kwargs or {},
    )
    image = finish(hidden_states, image_tables, image, block.norm2, block.ff)
    text = finish(encoder_hidden_states, text_tables, text, block.norm2_context, block.ff_context)
    return _saturated(text), image + from_ip_adapter[0] if from_ip_adapter else image


def flux_single(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    x = torch.cat([encoder_hidden_states, hidden_states], 1)
    y, gate = block.norm(x, emb=temb)
    widened = block.act_mlp(block.proj_mlp(y))
    attended = block.attn(
        hidden_states=y, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {}
    )
    branch = block.proj_out(torch.cat([attended, widened], 2))
    x, text_tokens = Stream(x, options).add(branch, gate), encoder_hidden_states.shape[1]
    x = _saturated(x)
    return x[:, :text_tokens], x[:, text_tokens:]


def wan(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Any,
    **options: Any,
) -> Tensor:
    # temb is [B, 6, H], or [B, S, 6, H] where each token has its own timestep.
    tables = block.scale_shift_table + temb.float()
    if temb.ndim == 4:  # samples may share them
        tables = tables.expand(hidden_states.shape[0], -1, -1, -1)
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = tables.unbind(-2)
    stream = Stream(hidden_states, options | {"rounding": "once"})  # as Wan itself does
    x = stream.add(
        block.attn1(stream.read(block.norm1, scale, shift), None, None, rotary_emb), gate
    )
    stream.x = x + block.attn2(
        block.norm2(x.float()).to(x.dtype), encoder_hidden_states, None, None
    )
    return stream.add(block.ffn(stream.read(block.norm3, mlp_scale, mlp_shift)), mlp_gate)


def norm_zero(
    layer: Any,
    x: Tensor,
    timestep: Tensor | None = None,
    class_labels: Tensor | None = None,
    hidden_dtype: torch.dtype | None = None,
    emb: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    if layer.emb is not None:
        emb = layer.emb(timestep, class_labels, hidden_dtype=hidden_dtype)
    shift, scale, *rest = layer.linear(layer.silu(emb)).chunk(6, 1)
    return Stream(x, options).read(layer.norm, scale, shift), *rest


def norm_zero_single(
    layer: Any, x: Tensor, emb: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    shift, scale, gate = layer.linear(layer.silu(emb)).chunk(3, 1)
    return Stream(x, options).read(layer.norm, scale, shift), gate


def norm_continuous(
    layer: Any, x: Tensor, conditioning_embedding: Tensor, **options: Any
) -> Tensor:
    # Unlike the others, this one has the scale first.
    scale, shift = layer.linear(layer.silu(conditioning_embedding).to(x.dtype)).chunk(2, 1)
    return Stream(x, options).read(layer.norm, scale, shift)
