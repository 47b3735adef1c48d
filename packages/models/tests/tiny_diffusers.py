"""Random diffusers transformers of each family, their inputs, and ways to run them."""

import copy
from functools import cache
from itertools import count

import diffusers
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from samebits.core.testing import normal
from samebits.models import patch

HEADS = {"num_attention_heads": 2, "attention_head_dim": 64}
AXES = {"axes_dims_rope": (16, 24, 24), "in_channels": 16, "joint_attention_dim": 40}
H3 = {"hidden_size": 96, "ffn_dim": 168, "text_dim": 40, "in_channels": 4, "rope_freq_dim": 8}
H3 |= {"time_embed_hidden_dim": 96, "time_embed_dim": 48}
WAN = {"ffn_dim": 168, "text_dim": 40, "in_channels": 4, "out_channels": 4}
SD3 = {"joint_attention_dim": 40, "caption_projection_dim": 128, "pooled_projection_dim": 24}
SD3 |= {"in_channels": 4, "out_channels": 4, "pos_embed_max_size": 8}
# The class, what makes it this variant at any size, and its tiny sizes.
MODELS = {
    "qwen_image": ("QwenImageTransformer2DModel", {}, AXES | {"out_channels": 4}),
    "flux": (
        "FluxTransformer2DModel",
        {"num_single_layers": 1, "guidance_embeds": True},
        AXES | {"pooled_projection_dim": 24},
    ),
    "wan": ("WanTransformer3DModel", {}, WAN),
    "sd3": ("SD3Transformer2DModel", {}, SD3),
    "minimax_h3": ("MiniMaxH3Transformer3DModel", {"num_refiner_layers": 1}, H3),
}
FAMILIES = tuple(MODELS)
VARIANTS = {
    "qwen_image_edit": ("qwen_image", {"zero_cond_t": True}),
    "qwen_image_layered": ("qwen_image", {"use_layer3d_rope": True, "use_additional_t_cond": True}),
    "wan_from_image": ("wan", {"image_dim": 24, "added_kv_proj_dim": 128}),
    "sd3.5": ("sd3", {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}),
}
MODELS |= {x: (MODELS[y][0], MODELS[y][1] | z, MODELS[y][2]) for x, (y, z) in VARIANTS.items()}
MODELS["minimax_h3_image"] = ("MiniMaxH3ImageTransformer2DModel", *MODELS["minimax_h3"][1:])
each_family = pytest.mark.parametrize("family", FAMILIES)
each_model = pytest.mark.parametrize("family", MODELS)
# The arguments that have a row for each sample. H3's samples share their timesteps.
BATCHED = (
    "hidden_states",
    "audio_hidden_states",
    "encoder_hidden_states",
    "encoder_hidden_states_image",
    "encoder_hidden_states_mask",
    "pooled_projections",
    "guidance",
    "additional_t_cond",
)


def tiny(family="flux", dtype=torch.bfloat16, device="cpu", **changes):
    return build(family, dtype, device, **HEADS | MODELS[family][2] | changes)


def build(family, dtype, device, **sizes):
    """A config's defaults are a published model's. Its dtypes are those of `from_pretrained`."""
    torch.manual_seed(0)
    name, options, _ = MODELS[family]
    with torch.device(device):
        model = getattr(diffusers, name)(**{"num_layers": 2} | options | sizes)
    for name, x in model.state_dict(keep_vars=True).items():
        if x.ndim == 1:  # else a norm's would be 0 or 1
            x.data += torch.randn_like(x) / 8
        if not set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
            x.data = x.data.to(dtype)
    return model.eval()


def patched(*args, **kwargs):
    return copy.deepcopy(_patched(*args, **kwargs))


@cache
def _patched(*args, **kwargs):
    model = tiny(*args, **kwargs)
    with patch(model, on_uncovered="raise"):
        return copy.deepcopy(model)


def with_lora(model, dtype=torch.float32, **options):
    """On every projection and convolution, and not zero."""
    torch.manual_seed(1)
    kinds = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d)
    names = [name for name, x in model.named_modules() if isinstance(x, kinds)]
    options = {"r": 4, "target_modules": names, "init_lora_weights": False} | options
    inject_adapter_in_model(LoraConfig(**options), model)
    for name, x in model.named_parameters():
        if "lora_" in name:
            x.data = x.data.to(dtype)
    return model


def inputs(model, samples=3, side=3, text=7):
    """For images of `side` by `side + 2` tokens. Each sample has its own timestep."""
    config, name, seeds = model.config, type(model).__name__, count()

    def random(*shape):
        return normal((samples, *shape), next(seeds)).to(model.dtype)

    tokens, times = side * (side + 2), torch.linspace(0.93, 0.17, samples)
    grid = torch.cartesian_prod(*(torch.arange(float(n)) for n in (1, side, side + 2)))
    prompt = random(text, config.get("joint_attention_dim") or config.text_dim)
    given = {"encoder_hidden_states": prompt, "timestep": times}
    if "pooled_projection_dim" in config:
        given["pooled_projections"] = random(config.pooled_projection_dim)
    if "Qwen" in name:
        images = 2 if config.zero_cond_t or config.use_layer3d_rope else 1
        lengths = (text - 2 * torch.arange(samples)).clamp(min=1)
        given |= {
            "hidden_states": random(images * tokens, config.in_channels),
            "encoder_hidden_states_mask": (torch.arange(text) < lengths[:, None]).long(),
            "img_shapes": [[(1, side, side + 2)] * images],
            "additional_t_cond": torch.arange(samples) % 2,
        }
    elif "Flux" in name:
        given |= {"hidden_states": random(tokens, config.in_channels), "guidance": 4 - times}
        given |= {"img_ids": grid, "txt_ids": torch.zeros(text, 3)}
    elif "SD3" in name:
        latents = random(config.in_channels, 2 * side, 2 * side + 4)
        given |= {"hidden_states": latents, "timestep": times * 1000}
    elif "Wan" in name:
        latents = random(config.in_channels, 2, 2 * side, 2 * side + 4)
        given |= {"hidden_states": latents, "timestep": times * 1000}
        if config.image_dim:
            given["encoder_hidden_states"] = random(512, config.text_dim)
            given["encoder_hidden_states_image"] = random(5, config.image_dim)
    else:
        audio = 0 if "Image" in name else 1
        tags = torch.tensor([1] * text + [2] * audio + [0] * tokens)
        rows = [(tags == x).nonzero()[:, 0] for x in range(3)]
        given |= {
            "hidden_states": random(tokens, 4 * config.in_channels),
            "timestep": torch.tensor([0.3, 0.8]),
            "timestep_indices": tags // 2,
            "token_tags": tags,
            "position_ids": torch.cat([torch.arange(text + audio)[:, None].expand(-1, 3), grid]),
            "text_indices": rows[1],
        }
        if audio:
            given |= {"audio_hidden_states": random(audio, config.audio_in_channels)}
            given |= {"video_indices": rows[0], "audio_indices": rows[2]}
        else:
            given |= {"image_indices": rows[0], "pdd_step_index": 2}
    return {x: y.to(model.device) if torch.is_tensor(y) else y for x, y in given.items()}


def select(given, rows):
    batched = BATCHED if "timestep_indices" in given else (*BATCHED, "timestep")
    return {name: x[rows] if name in batched else x for name, x in given.items()}


def velocity(model, given):
    """A row for each sample, with H3's audio after its video."""
    return torch.cat([x.flatten(1) for x in model(**given, return_dict=False)], 1)


@torch.no_grad()
def alone(model, given):
    """Each sample from a call of its own, as a sampler makes it: with no padding and no mask."""
    results = []
    for at in range(len(given["hidden_states"])):
        sample = select(given, [at])
        if (mask := sample.pop("encoder_hidden_states_mask", None)) is not None:
            sample["encoder_hidden_states"] = sample["encoder_hidden_states"][:, : mask.sum()]
        results.append(velocity(model, sample))
    return torch.cat(results)
