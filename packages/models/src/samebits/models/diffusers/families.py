"""The transformers that the patch knows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samebits.models.diffusers import processors


class Family(NamedTuple):
    """What the patch needs to know of a transformer.

    Attributes:
        processor: the name of its attention processor's class.
        source: the digest of the code that `attend` stands for.
        attend: what its attention modules are to run.
        inputs: gives a small call's arguments, from the config.
        positions: the child that turns positions, which all samples share, into RoPE's tables.
        reads_prompt: the child that reads the prompt before a projection has rounded it.
        fuses_norms: whether adaln's patch takes its blocks.
    """

    processor: str
    source: str
    attend: Callable[..., Any]
    inputs: Callable[[Any], dict[str, Any]]
    positions: str | None
    reads_prompt: str | None = None
    fuses_norms: bool = True

    def positions_in(self, transformer: nn.Module) -> nn.Module | None:
        """It sees no sample, so whatever it runs can't make one drift."""
        return transformer._modules.get(self.positions or "")


def family_of(module: nn.Module) -> Family | None:
    """By name, since a version of diffusers may lack a family; sharding makes subclasses."""
    names = [x.__name__ for x in type(module).__mro__ if x.__module__.startswith("diffusers.")]
    return next((FAMILIES[name] for name in names if name in FAMILIES), None)


def is_kept_in_float32(transformer: Any, name: str) -> bool:
    """Whether `from_pretrained` leaves this module or parameter in float32, in a 16-bit model."""
    return any(x in name.split(".") for x in transformer._keep_in_fp32_modules or ())


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(1, *shape)


def _qwen_image(config: Any) -> dict[str, Any]:
    return {
        "hidden_states": _zeros(2, config.in_channels),
        "encoder_hidden_states": _zeros(2, config.joint_attention_dim),
        "encoder_hidden_states_mask": torch.tensor([[1, 0]]),
        "timestep": _zeros(),
        "img_shapes": [[(1, 1, 1), (1, 1, 1)]],
        "additional_t_cond": _zeros().long(),
    }


def _flux(config: Any) -> dict[str, Any]:
    ids = torch.zeros(2, len(config.axes_dims_rope))
    return {
        "hidden_states": _zeros(2, config.in_channels),
        "encoder_hidden_states": _zeros(2, config.joint_attention_dim),
        "pooled_projections": _zeros(config.pooled_projection_dim),
        "timestep": _zeros(),
        "guidance": _zeros() if config.guidance_embeds else None,
        "img_ids": ids,
        "txt_ids": ids,
    }


def _sd3(config: Any) -> dict[str, Any]:
    return {
        "hidden_states": _zeros(config.in_channels, config.patch_size, config.patch_size),
        "encoder_hidden_states": _zeros(2, config.joint_attention_dim),
        "pooled_projections": _zeros(config.pooled_projection_dim),
        "timestep": _zeros(),
    }


def _wan(config: Any) -> dict[str, Any]:
    inputs = {
        "hidden_states": _zeros(config.in_channels, *config.patch_size),
        "encoder_hidden_states": _zeros(2, config.text_dim),
        "timestep": _zeros(),
    }
    if config.image_dim is not None:
        # With positions, the model takes a first and a last frame for each sample.
        frames, tokens = (2, config.pos_embed_seq_len // 2) if config.pos_embed_seq_len else (1, 2)
        inputs["encoder_hidden_states_image"] = torch.zeros(frames, tokens, config.image_dim)
    return inputs


def _minimax_h3_image(config: Any) -> dict[str, Any]:
    rows = torch.arange(3)
    return {
        "hidden_states": _zeros(2, config.in_channels * torch.Size(config.patch_size).numel()),
        "encoder_hidden_states": _zeros(1, config.text_dim),
        "timestep": _zeros(),
        "timestep_indices": rows * 0,
        "token_tags": rows,
        "position_ids": torch.zeros(3, 3),
        "text_indices": rows[:1],
        "image_indices": rows[1:],
        "pdd_step_index": 0,
    }


def _minimax_h3(config: Any) -> dict[str, Any]:
    inputs = _minimax_h3_image(config)
    del inputs["pdd_step_index"]
    inputs["video_indices"], inputs["audio_indices"] = inputs.pop("image_indices").chunk(2)
    inputs["hidden_states"] = inputs["hidden_states"][:, :1]
    return inputs | {"audio_hidden_states": _zeros(1, config.audio_in_channels)}


FAMILIES = {
    "QwenImageTransformer2DModel": Family(
        "QwenDoubleStreamAttnProcessor2_0",
        "799b7866da1c",
        processors.qwen_image,
        _qwen_image,
        "pos_embed",
        "txt_norm",
    ),
    "FluxTransformer2DModel": Family(
        "FluxAttnProcessor", "da5af34a7df9", processors.flux, _flux, "pos_embed"
    ),
    "WanTransformer3DModel": Family(
        "WanAttnProcessor", "51074d7dac33", processors.wan, _wan, "rope", "condition_embedder"
    ),
    "SD3Transformer2DModel": Family(
        "JointAttnProcessor2_0", "b5070a01df7b", processors.sd3, _sd3, None, fuses_norms=False
    ),
    "MiniMaxH3Transformer3DModel": Family(
        "MiniMaxH3AttnProcessor", "afedc738f896", processors.minimax_h3, _minimax_h3, "rope"
    ),
    "MiniMaxH3ImageTransformer2DModel": Family(
        "MiniMaxH3ImageAttnProcessor",
        "afedc738f896",
        processors.minimax_h3,
        _minimax_h3_image,
        "rope",
    ),
}
