"""diffusers' own pipelines, unmodified, on tiny models with the RL schedulers."""

from contextlib import ExitStack

import pytest
import torch

from samebits.core.testing import assert_same_bits, normal
from samebits.sigma_h3 import SigmaSchedule, oracle

BF16, FP32 = torch.bfloat16, torch.float32
SIZES = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
DYNAMIC = {"use_dynamic_shifting": True, "shift": 3.0}
STEPS = 4


def embeds(device, dtype, *names):
    shapes = {name: (2, 4) if "pooled" in name else (2, 5, 12) for name in names}
    return {name: normal(x, at).to(device, dtype) for at, (name, x) in enumerate(shapes.items())}


def assembled(pipeline, transformer, scheduler, *absent):
    return pipeline(transformer=transformer, scheduler=scheduler, vae=None, **dict.fromkeys(absent))


def flux(diffusers):
    model = diffusers.FluxTransformer2DModel(
        **SIZES,
        num_single_layers=1,
        in_channels=8,
        axes_dims_rope=(4, 6, 6),
        joint_attention_dim=12,
        pooled_projection_dim=4,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**DYNAMIC)
    absent = "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"
    pipe = assembled(diffusers.FluxPipeline, model, scheduler, *absent)
    return pipe, ("prompt_embeds", "pooled_prompt_embeds"), {}


def sd3(diffusers):
    model = diffusers.SD3Transformer2DModel(
        **SIZES,
        in_channels=4,
        out_channels=4,
        joint_attention_dim=12,
        caption_projection_dim=32,
        pooled_projection_dim=4,
        pos_embed_max_size=8,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    absent = [part + n for part in ("text_encoder", "tokenizer") for n in ("", "_2", "_3")]
    pipe = assembled(diffusers.StableDiffusion3Pipeline, model, scheduler, *absent)
    names = "prompt_embeds", "pooled_prompt_embeds"
    return pipe, (*names, *(f"negative_{name}" for name in names)), {"guidance_scale": 3.0}


def qwen_image(diffusers):
    model = diffusers.QwenImageTransformer2DModel(
        **SIZES, in_channels=8, out_channels=2, axes_dims_rope=(4, 6, 6), joint_attention_dim=12
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**DYNAMIC, shift_terminal=0.02)
    pipe = assembled(diffusers.QwenImagePipeline, model, scheduler, "text_encoder", "tokenizer")
    return pipe, ("prompt_embeds",), {"true_cfg_scale": 1.0}


def wan(diffusers):
    """Its latents start in float32, whatever the model's dtype."""
    model = diffusers.WanTransformer3DModel(
        **SIZES, in_channels=4, out_channels=4, text_dim=12, ffn_dim=32
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    pipe = assembled(diffusers.WanPipeline, model, scheduler, "text_encoder", "tokenizer")
    return pipe, ("prompt_embeds", "negative_prompt_embeds"), {"num_frames": 5, "guidance_scale": 3}


def minimax_h3(diffusers):
    """It makes one sample, steps two schedulers, and writes its latents in place."""
    from diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3 import (
        MiniMaxH3CoreDenoiseStep,
    )

    sizes = "hidden_size", "ffn_dim", "time_embed_hidden_dim", "time_embed_dim", "freq_dim"
    model = diffusers.MiniMaxH3Transformer3DModel(
        **SIZES, **dict.fromkeys(sizes, 32), text_dim=12, rope_freq_dim=2
    )
    pipe = MiniMaxH3CoreDenoiseStep().init_pipeline()
    pipe.update_components(
        transformer=model,
        scheduler=diffusers.MiniMaxH3Scheduler(),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
    )
    return pipe, ("prompt_embeds",), {"text_token_tags": torch.ones(5, dtype=torch.int64)}


FAMILIES = {each.__name__: each for each in (flux, sd3, qwen_image, wan, minimax_h3)}


class Tiny:
    """A pipeline, and a record of its model's calls."""

    def __init__(self, family, device, dtype=BF16):
        import diffusers

        torch.manual_seed(0)
        self.is_h3 = family == "minimax_h3"
        self.pipe, names, options = FAMILIES[family](diffusers)
        self.pipe.set_progress_bar_config(disable=True)
        self.model = torch.nn.Module.to(self.pipe.transformer, device, dtype)
        self.options = options | embeds(device, dtype, *names)
        self.schedulers = ("scheduler", "audio_scheduler") if self.is_h3 else ("scheduler",)

    def use_ours(self):
        from samebits.sigma_h3.integrations import diffusers

        ours = diffusers.MiniMaxH3RLScheduler if self.is_h3 else diffusers.FlowMatchRLScheduler
        new = {name: ours.from_config(getattr(self.pipe, name).config) for name in self.schedulers}
        if self.is_h3:
            self.pipe.update_components(**new)
        else:
            self.pipe.scheduler = new["scheduler"]

    def run(self, size=32, **rollout):
        """The final latents. With options for `rollout`, it keeps `trajectories` and `calls`."""
        generators = [torch.Generator().manual_seed(seed) for seed in range(2 - self.is_h3)]
        options = self.options | {"height": size, "width": size, "num_inference_steps": STEPS}
        self.calls = []

        def remember(_, args, kwargs):
            self.calls.append(kwargs)

        with ExitStack() as stack:
            stack.enter_context(self.model.register_forward_pre_hook(remember, with_kwargs=True))
            self.trajectories = [
                stack.enter_context(getattr(self.pipe, name).rollout(generators, **rollout))
                for name in self.schedulers
                if rollout
            ]
            if not self.is_h3:
                return self.pipe(**options, generator=generators, output_type="latent")[0]
            options |= {"prompt_embeds": options["prompt_embeds"][:1]}
            options |= {"num_inference_steps": STEPS + 1, "generator": generators[0]}
            return self.pipe(**options, output=["latents", "audio_latents"])

    def velocities(self, step, *latents):
        """What a trainer computes: the model on recorded latents, and the pipeline's guidance."""
        count = len(self.calls) // STEPS
        calls = self.calls[count * step : count * (step + 1)]
        if self.is_h3:
            inputs = dict(zip(("hidden_states", "audio_hidden_states"), latents, strict=True))
            return self.model(**calls[0] | inputs)
        x = latents[0].to(calls[0]["hidden_states"].dtype)
        x = x.repeat(len(calls[0]["hidden_states"]) // len(x), *[1] * (x.ndim - 1))
        outputs = [self.model(**call | {"hidden_states": x})[0] for call in calls]
        if "guidance_scale" not in self.options:
            return outputs
        without, with_prompt = outputs[::-1] if count == 2 else outputs[0].chunk(2)
        return [without + self.options["guidance_scale"] * (with_prompt - without)]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_with_no_stochastic_step_the_result_is_the_originals(family, dtype, device):
    tiny = Tiny(family, device, dtype)
    expected = tiny.run()
    tiny.use_ours()
    assert_same_bits(tiny.run(window=[]), expected)
    with pytest.raises(AssertionError):
        assert_same_bits(tiny.run(window=[1]), expected)
    assert_same_bits(tiny.run(), expected)


@pytest.mark.parametrize("kind", ["flow_grpo", "dance_grpo", "cps"])
@pytest.mark.parametrize("family", FAMILIES)
def test_training_replays_the_rollouts_logprobs(family, kind, device):
    """The batch is the rollout's, since an unpatched model's velocity depends on it."""
    tiny = Tiny(family, device)
    tiny.use_ours()
    tiny.run(kind=kind, noise_level=0.6, window=[0, 2])
    for step in (0, 2):
        batches = [each.select(range(each.num_samples), step) for each in tiny.trajectories]
        with torch.no_grad():  # with a gradient, PyTorch may choose other kernels
            velocities = tiny.velocities(step, *(batch.latents for batch in batches))
        for batch, velocity in zip(batches, velocities, strict=True):
            assert_same_bits(batch.replay(velocity).logprob, batch.logprob)
            assert (batch.replay(velocity * 1.1).logprob != batch.logprob).all()
    velocity = tiny.velocities(step, *(batch.latents for batch in batches))[0]
    batches[0].replay(velocity).logprob.sum().backward()
    assert tiny.model.proj_out.weight.grad.any()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_little_noise_stays_beside_the_originals_result(family):
    """The scheduler has the family's sign and sigmas, or it would land somewhere else."""
    tiny = Tiny(family, "cpu", FP32)
    expected = tiny.run()
    tiny.use_ours()
    torch.testing.assert_close(
        tiny.run(kind="dance_grpo", noise_level=1e-4), expected, atol=2e-3, rtol=0
    )
    assert tiny.trajectories[0].stochastic_steps() == list(range(STEPS))


@pytest.mark.parametrize("family", ["flux", "qwen_image"])
def test_a_trajectory_keeps_the_shift_of_its_resolution(family):
    tiny, runs = Tiny(family, "cpu", FP32), []
    tiny.use_ours()
    for size in (32, 256):
        tiny.run(size, kind="flow_grpo")
        runs.append((tiny.trajectories[0].select([0, 1], 1), tiny.pipe.scheduler.sigmas))
    assert runs[0][1][1] < runs[1][1][1]
    for batch, sigmas in runs:
        x, v, y = (each.double() for each in (batch.latents, batch.velocity, batch.next_latents))
        options = {"kind": "flow_grpo", "noise_level": 0.7, "velocity_toward": "noise"}
        schedule = SigmaSchedule(sigmas.double(), sigmas, STEPS)
        exact = oracle.sde_step(schedule, 1, x, v, next_sample=y, **options).logprob
        assert_same_bits(batch.replay(batch.velocity).logprob, batch.logprob)
        torch.testing.assert_close(batch.logprob.double(), exact, atol=2e-6, rtol=0)


def test_a_saved_pipeline_loads_with_its_scheduler(tmp_path):
    tiny = Tiny("qwen_image", "cpu", FP32)
    tiny.use_ours()
    expected, kind = tiny.run(window=[1]), type(tiny.pipe.scheduler)
    tiny.pipe.save_pretrained(tmp_path)
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer"))
    tiny.pipe = type(tiny.pipe).from_pretrained(tmp_path, **absent)
    assert type(tiny.pipe.scheduler) is kind
    assert_same_bits(tiny.run(window=[1]), expected)
