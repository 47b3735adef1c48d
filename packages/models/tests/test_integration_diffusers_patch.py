"""Pipelines and wrappers, and what the patch lists or refuses."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.transformers import transformer_flux
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from samebits.adaln.integrations.diffusers import patch as patch_adaln
from samebits.core import trace
from samebits.core.patching import PatchError
from samebits.core.testing import assert_same_bits, normal
from samebits.core.testing.patches import one_rank_mesh
from samebits.models import UncoveredWarning, patch
from samebits.models.diffusers.families import is_kept_in_float32
from samebits.models.parts.patch_embedding import patch_embedding_part

from . import tiny_models
from .tiny_diffusers import alone, each_family, inputs, patched, tiny, velocity, with_lora


def is_patched(model):
    return any("forward" in vars(x) for x in model.modules())


@torch.no_grad()
def run(model):
    return velocity(model, inputs(model))


def test_a_pipeline_samples_the_same_in_any_batch():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    first, second = (tiny("wan", torch.float32, num_layers=n) for n in (1, 2))
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, first, second, boundary_ratio=0.5)
    pipeline.set_progress_bar_config(disable=True)
    given = inputs(first)
    prompts, latents = given["encoder_hidden_states"], given["hidden_states"]

    def sample(rows):
        options = {"height": 48, "width": 80, "num_frames": 5, "output_type": "latent"}
        options |= {"prompt_embeds": prompts[rows], "negative_prompt_embeds": -prompts[rows]}
        return pipeline(latents=latents[rows], num_inference_steps=3, **options).frames

    assert not torch.equal(sample([1]), sample([0, 1, 2])[[1]])
    with patch(pipeline) as handle:
        assert handle.uncovered == {}
        assert_same_bits(sample([1]), sample([0, 1, 2])[[1]])
        assert all(x.patch_embedding.forward.calls for x in (first, second))
    assert not is_patched(first)
    assert not is_patched(second)


def test_a_pipeline_keeps_its_vae_and_encoders_and_lists_its_controlnet():
    vae, encoder = diffusers.AutoencoderKL(), nn.Linear(2, 2)
    sizes = {"attention_head_dim": 8, "num_attention_heads": 1, "joint_attention_dim": 8}
    controlnet = diffusers.FluxControlNetModel(num_layers=1, num_single_layers=0, **sizes)
    transformer = with_lora(tiny(num_layers=1), target_modules=["proj_mlp"], lora_dropout=0.1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxControlNetPipeline(
        scheduler, vae, encoder, None, None, None, transformer, controlnet
    )
    with pytest.warns(UncoveredWarning, match="controlnet: is a FluxControlNetModel") as caught:
        uncovered = patch(pipeline).uncovered
    assert caught[0].filename == __file__
    dropout = "transformer.single_transformer_blocks.0.proj_mlp.lora_dropout.default"
    assert uncovered.keys() == {"controlnet", dropout}
    assert [is_patched(x) for x in (transformer, vae, encoder)] == [True, False, False]


def test_a_modular_pipeline():
    pipeline, transformer = diffusers.MiniMaxH3ModularPipeline(), tiny("minimax_h3")
    pipeline.update_components(transformer=transformer)
    assert patch(pipeline).uncovered == {}
    assert_same_bits(run(transformer), run(patched("minimax_h3")))


def test_adapters_before_or_after_the_patch_and_peft_wrapper():
    def wrapped(model):
        torch.manual_seed(1)
        config = LoraConfig(r=4, target_modules=["to_q", "linear"], init_lora_weights=False)
        return get_peft_model(model, config)

    before, after = wrapped(tiny()), wrapped(patched())
    assert patch(before).uncovered == {}
    given, base = inputs(tiny()), run(patched())
    assert_same_bits(velocity(before, given), alone(after, given))
    assert not torch.equal(velocity(before, given), base)
    with before.disable_adapter():
        assert_same_bits(velocity(before, given), base)


def test_load_lora_weights_before_or_after_the_patch():
    def loaded(model):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        pipeline = diffusers.FluxPipeline(scheduler, *[None] * 5, model)
        pipeline.load_lora_weights({f"transformer.{x}": y for x, y in weights.items()})
        return pipeline

    weights = get_peft_model_state_dict(with_lora(tiny(), target_modules=["to_q", "linear"]))
    before, after = loaded(tiny(dtype=torch.float32)), loaded(patched("flux", torch.float32))
    patch(before, on_uncovered="raise")
    adapted = run(before.transformer)
    assert_same_bits(alone(after.transformer, inputs(after.transformer)), adapted)
    after.unload_lora_weights()
    assert_same_bits(run(after.transformer), run(patched("flux", torch.float32)))
    assert not torch.equal(run(after.transformer), adapted)


@pytest.mark.parametrize("family", ["qwen_image", "wan_from_image"])
@torch.no_grad()
def test_autocast_inside_the_patch_still_rounds_the_prompt(family):
    """As when the patch comes after `Accelerator.prepare`."""
    masters = tiny(family, torch.float32)
    masters.forward = torch.autocast("cpu", torch.bfloat16)(masters.forward)
    patch(masters, on_uncovered="raise")
    assert_same_bits(run(masters), run(patched(family)))


def test_a_wrapper_that_also_holds_a_language_model():
    for names in (["encoder", "transformer"], ["transformer", "encoder"]):
        models = {"encoder": tiny_models.tiny(), "transformer": tiny()}
        wrapper = nn.ModuleDict({name: models[name] for name in names})
        with pytest.raises(PatchError, match="holds both"):
            patch(wrapper)
        assert not is_patched(wrapper)
    patch(nn.ModuleList([diffusers.AutoencoderKL(), models["encoder"]]), on_uncovered="ignore")
    assert is_patched(models["encoder"])


def test_a_subclass_that_passes_its_arguments_on():
    class Passing(diffusers.SD3Transformer2DModel):
        def forward(self, hidden_states, *args, **kwargs):
            return super().forward(hidden_states, *args, **kwargs)

    model = tiny("sd3")
    model.__class__, given = Passing, inputs(model)
    assert patch(model).uncovered == {}
    names = ("hidden_states", "encoder_hidden_states", "pooled_projections", "timestep")
    assert_same_bits(model(*map(given.get, names)).sample, patched("sd3")(**given).sample)


@each_family
def test_copies_and_pickles_stay_patched(family):
    model = tiny(family)
    theirs = run(model)
    with patch(model):
        ours, copies = run(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert not torch.equal(ours, theirs)
    for other in copies:
        assert_same_bits(run(other), ours)
    patch(other).undo()
    assert not is_patched(other)
    assert_same_bits(run(other), theirs)


@pytest.mark.parametrize("family", ["qwen_image", "flux", "wan", "minimax_h3", "minimax_h3_image"])
def test_it_fuses_what_adaln_does(family):
    model = patched(family)
    with trace() as records:
        run(model)
    assert sum(x.operator == "adaln" for x in records) >= 6


def test_beside_adalns_own_patch():
    model = tiny("qwen_image")
    with patch_adaln(model), patch(model):
        assert_same_bits(run(model), run(patched("qwen_image")))
    assert not is_patched(model)
    model = tiny("minimax_h3")  # there, that patch would leave the norms' weights unrounded
    with patch_adaln(model), pytest.raises(PatchError, match="undo that patch first"):
        patch(model)


@each_family
def test_fsdp_with_float32_masters(family):
    model = patched(family, torch.float32)
    # Otherwise FSDP would round the timesteps and RoPE's tables.
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    kept = {x for name, x in model.named_parameters() if is_kept_in_float32(model, name)}
    blocks = model.blocks if family == "wan" else model.transformer_blocks
    with one_rank_mesh() as mesh:
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=kept)
        result = velocity(model, inputs(tiny(family)))
        result.sum().backward()
        assert all(x.grad is not None for x in blocks[0].parameters())
    assert_same_bits(result.detach(), run(patched(family)))


@each_family
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_group_offloading_after_the_patch(family, level):
    model, cpu = patched(family), torch.device("cpu")
    expected = run(model)
    model.enable_group_offload(cpu, cpu, level, num_blocks_per_group=1)
    assert_same_bits(run(model), expected)


def test_compiled_blocks(device):
    """On a CPU, Inductor's C++ would take a minute to build."""
    model = with_lora(patched("qwen_image").to(device), target_modules=["to_q"])
    expected, backend = run(model), "inductor" if device.type == "cuda" else "aot_eager"
    model.compile_repeated_blocks(fullgraph=True, backend=backend)
    assert_same_bits(velocity(model, inputs(model)).detach(), expected)


@pytest.mark.parametrize(
    ("convolution", "shape"),
    [
        (nn.Conv2d(3, 8, (2, 3), (2, 3)), (2, 3, 5, 7)),
        (nn.Conv2d(3, 8, 2, 2, bias=False), (3, 4, 6)),
        (nn.Conv3d(3, 8, (1, 2, 2), (1, 2, 2)), (2, 3, 2, 5, 4)),
    ],
)
def test_patches_that_leave_a_remainder_or_have_no_batch(convolution, shape):
    got = patch_embedding_part(convolution).function(convolution, normal(shape, 0), dtype=None)
    torch.testing.assert_close(got, convolution(normal(shape, 0)))


@pytest.mark.parametrize("other", [{"stride": 1}, {"padding": 1}, {"dilation": 2}, {"groups": 2}])
def test_another_convolution_is_listed(other):
    model = tiny("sd3")
    model.pos_embed.proj = nn.Conv2d(4, 128, 2, **{"stride": 2} | other)
    assert patch_embedding_part(model.pos_embed.proj) is None
    assert "pos_embed.proj" in patch(model, on_uncovered="ignore").uncovered


class Counting(transformer_flux.FluxAttnProcessor):
    calls = 0

    def __call__(self, attn, *args):
        self.calls += 1
        return super().__call__(attn, *args)


def test_another_processor_stays_and_is_listed():
    model, processor = tiny(), Counting()
    model.transformer_blocks[1].attn.set_processor(processor)
    with pytest.raises(PatchError, match="the processor Counting"):
        patch(model, on_uncovered="raise")
    assert not is_patched(model)
    assert patch(model, on_uncovered="ignore").uncovered.keys() == {"transformer_blocks.1.attn"}
    run(model)
    assert processor.calls == 1


def test_an_ip_adapter_is_listed_and_still_acts():
    model = tiny(dtype=torch.float32)
    processor = transformer_flux.FluxIPAdapterAttnProcessor(128, 8)
    model.transformer_blocks[0].attn.set_processor(processor)
    given = inputs(model) | {"joint_attention_kwargs": {"ip_hidden_states": [normal((3, 4, 8), 0)]}}
    expected = velocity(model, given)
    assert patch(model, on_uncovered="ignore").uncovered.keys() == {"transformer_blocks.0.attn"}
    torch.testing.assert_close(velocity(model, given), expected, atol=1e-4, rtol=1e-4)


def test_a_processor_whose_code_has_changed_is_listed():
    changed = type("FluxAttnProcessor", (Counting,), {})
    model = tiny()
    model.transformer_blocks[0].attn.set_processor(changed())
    (reason,) = patch(model, on_uncovered="ignore").uncovered.values()
    assert "wasn't written for" in reason


def test_another_backend_is_listed_before_the_patch_and_refused_after():
    model = tiny()
    model.transformer_blocks[0].attn.set_attention_backend("_native_math")
    (reason,) = patch(model, on_uncovered="ignore").uncovered.values()
    assert "the backend '_native_math'" in reason
    with attention_backend("_native_math"), pytest.raises(PatchError, match="'_native_math'"):
        run(model)
    model.transformer_blocks[1].attn.set_attention_backend("_native_math")
    with pytest.raises(PatchError, match=r"'_native_math'.*undo the patch"):
        run(model)


def test_another_processor_after_the_patch_is_refused():
    model = patched()
    model.set_attn_processor(Counting())
    with pytest.raises(PatchError, match="the processor Counting"):
        run(model)


def test_quantised_weights_are_listed():
    model = tiny()
    layer = model.transformer_blocks[0].ff.net[2]
    layer.weight = nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    ((name, reason),) = patch(model, on_uncovered="ignore").uncovered.items()
    assert (name, "quantised" in reason) == ("transformer_blocks.0.ff.net.2", True)
    assert "forward" not in vars(layer)


def test_a_sum_in_an_unknown_module_is_listed():
    model = tiny("wan")
    model.blocks[1].ffn.net[1] = nn.Softmax(-1)
    assert patch(model, on_uncovered="ignore").uncovered.keys() == {"blocks.1.ffn.net.1"}


def cached(config, **options):
    return lambda model: model.enable_cache(config(**options))


STEPPED = {"current_timestep_callback": lambda: 500, "spatial_attention_block_skip_range": 2}
SETUPS = {
    "faster_cache": cached(diffusers.FasterCacheConfig, **STEPPED, is_guidance_distilled=True),
    "pyramid_attention": cached(diffusers.PyramidAttentionBroadcastConfig, **STEPPED),
    "fbc": cached(diffusers.FirstBlockCacheConfig),
    "layer_skip": lambda model: apply_layer_skip(model, LayerSkipConfig([0], "transformer_blocks")),
    # `enable_parallelism` notes it so, and needs several ranks.
    "parallelism": lambda model: setattr(
        model, "_parallel_config", diffusers.ContextParallelConfig(ring_degree=2)
    ),
}


@pytest.mark.parametrize("name", SETUPS)
def test_caches_skipped_layers_and_parallelism_are_refused(name):
    before, after = tiny(), patched()
    expected = run(after)
    for model in (before, after):
        SETUPS[name](model)
    with pytest.raises(PatchError, match=name):
        patch(before)
    assert "forward" not in vars(before.proj_out)
    with after.cache_context("cond"), pytest.raises(PatchError, match=name):
        run(after)
    if after.is_cache_enabled:
        after.disable_cache()
        assert_same_bits(run(after), expected)


@pytest.mark.parametrize("row", [[0, 0, 1, 1, 1, 1, 1], [1, 1, 0, 1, 0, 0, 0]])
def test_padding_before_a_real_token_is_refused(row):
    model = patched("qwen_image")
    given = inputs(model)
    mask = given["encoder_hidden_states_mask"]
    mask[1] = torch.tensor(row)
    with pytest.raises(ValueError, match=r"encoder_hidden_states_mask .* pad on the right"):
        model(**given)
    x = normal((3, 7, 128), 0).bfloat16()
    with pytest.raises(RuntimeError, match="pad on the right"):
        model.transformer_blocks[0](x, x, mask, x[:, 0])


def test_an_attention_mask_is_refused():
    model, mask = patched(), torch.ones(3, 22, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"attention_mask must be None.*\[3, 22\]"):
        model(**inputs(model), joint_attention_kwargs={"attention_mask": mask})


def test_another_diffusers_model_is_refused():
    with pytest.raises(PatchError, match=r"found no QwenImage.* in AutoencoderKL"):
        patch(diffusers.AutoencoderKL())


SCRIPTS = {
    "transformers": """
import diffusers
sizes = {"num_layers": 1, "num_attention_heads": 1, "caption_projection_dim": 64}
model = diffusers.SD3Transformer2DModel(**sizes)
assert patch(model).uncovered == {}
model(torch.ones(1, 16, 2, 2), torch.ones(1, 2, 4096), torch.ones(1, 2048), torch.ones(1))
""",
    "diffusers": """
from tiny_models import patched
patched()(torch.tensor([[1, 2]]))
""",
}


@pytest.mark.parametrize("missing", SCRIPTS)
def test_each_framework_works_without_the_other(missing):
    hidden = dict.fromkeys([missing, "peft"])
    script = f"import sys, torch\nsys.modules.update({hidden})\nfrom samebits.models import patch"
    command = [sys.executable, "-c", script + SCRIPTS[missing]]
    subprocess.run(command, check=True, cwd=Path(__file__).parent)


def test_samples_of_different_shapes_in_one_batch_are_refused():
    """diffusers gives the first sample's positions to all."""
    model = patched("qwen_image")
    given = inputs(model, samples=2)
    repeated = given | {"img_shapes": given["img_shapes"] * 2}
    assert_same_bits(velocity(model, repeated), velocity(model, given))
    with pytest.raises(ValueError, match="img_shapes must be the same for every sample"):
        model(**given | {"img_shapes": [[(1, 3, 5)], [(1, 5, 3)]]})

    model = patched("flux")
    given = inputs(model, samples=2)
    with pytest.raises(ValueError, match="img_ids must be the same for every sample"):
        model(**given | {"img_ids": torch.stack([given["img_ids"], given["img_ids"].flip(0)])})


def test_autocast_in_training_alone_is_named():
    model = tiny("flux", torch.float32, num_layers=1)
    handle, rollout = patch(nn.ModuleDict({"policy": model})), run(model)
    with torch.autocast("cpu", torch.bfloat16), pytest.warns(UncoveredWarning, match="a dtype"):
        assert not torch.equal(run(model).float(), rollout)
    assert list(handle.uncovered) == ["policy"]
