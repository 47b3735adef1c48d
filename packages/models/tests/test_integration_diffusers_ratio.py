"""The whole job for each family: diffusers' pipeline rolls out, and training gets a ratio of 1.

Each `predict` is what a trainer writes: the pipeline's calls and guidance, for recorded rows.
"""

from contextlib import ExitStack

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3 import (
    MiniMaxH3CoreDenoiseStep,
)

from samebits.core.testing import assert_same_bits, normal
from samebits.models import patch
from samebits.sigma_h3 import Trajectory
from samebits.sigma_h3.integrations.diffusers import FlowMatchRLScheduler, MiniMaxH3RLScheduler

from .tiny_diffusers import tiny, with_lora

SAMPLES, STEPS, TEXT, GUIDANCE = 3, 3, 5, 3.0
SIZE = {"height": 32, "width": 48}
NO_ENCODERS = dict.fromkeys(("vae", "text_encoder", "tokenizer"))


class Job:
    """Subclasses make `pipeline`. `prompts` has its arguments that have a row for each sample."""

    rollouts = ([0, 1], [2])
    window = (0, 1)
    has_pooled, text = False, TEXT

    def __init__(self, dtype, device):
        self.dtype, self.device = dtype, device
        shapes = {"prompt_embeds": (self.text, 40)}
        shapes |= {"pooled_prompt_embeds": (24,)} if self.has_pooled else {}
        shapes |= {f"negative_{name}": shape for name, shape in shapes.items()}
        self.prompts = {
            name: normal((SAMPLES, *shape), seed).to(device, dtype)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        self.pipeline = self.make_pipeline()
        self.pipeline.set_progress_bar_config(disable=True)

    def transformer(self, family, **changes):
        model = tiny(family, self.dtype, self.device, **{"num_layers": 1} | changes)
        model.enable_gradient_checkpointing()
        return with_lora(model, target_modules=["to_q", "to_v", "proj_out"])

    def roll_out(self, samples):
        generators = [torch.Generator().manual_seed(x) for x in samples]
        given = {name: x[samples] for name, x in self.prompts.items()} | self.options | SIZE
        with self.pipeline.scheduler.rollout(generators, window=list(self.window)) as trajectory:
            self.pipeline(
                **given, num_inference_steps=STEPS, generator=generators, output_type="latent"
            )
        return trajectory

    def batches(self, trajectory):
        return trajectory.batches(5, shuffle=torch.Generator().manual_seed(0))

    def under_both_prompts(self, model, batch, **given):
        """The negative prompt's velocity, and then the prompt's."""
        names = {
            "prompt_embeds": "encoder_hidden_states",
            "pooled_prompt_embeds": "pooled_projections",
            "prompt_embeds_mask": "encoder_hidden_states_mask",
        }
        for prefix in ("negative_", ""):
            held = {y: self.prompts.get(prefix + x) for x, y in names.items()}
            rows = {name: x[batch.samples] for name, x in held.items() if x is not None}
            yield model(**rows, **given).sample


def guided(negative, positive):
    return negative + GUIDANCE * (positive - negative)


class Flux(Job):
    """Guidance-distilled, with true guidance besides."""

    has_pooled, pipeline_class = True, diffusers.FluxPipeline

    def make_pipeline(self):
        self.options = {"guidance_scale": 3.5, "true_cfg_scale": GUIDANCE}
        return self.pipeline_class(
            scheduler=FlowMatchRLScheduler(use_dynamic_shifting=True),
            transformer=self.transformer("flux", in_channels=64),
            **NO_ENCODERS | dict.fromkeys(("text_encoder_2", "tokenizer_2")),
        )

    def predict(self, batch):
        grid = torch.cartesian_prod(*map(torch.arange, (1, 2, 3)))
        both = self.under_both_prompts(
            self.pipeline.transformer,
            batch,
            hidden_states=batch.latents,
            timestep=batch.timesteps.to(batch.velocity.dtype) / 1000,
            guidance=torch.full_like(batch.timesteps, 3.5),
            img_ids=grid.to(batch.latents),
            txt_ids=batch.latents.new_zeros(TEXT, 3),
        )
        return guided(*both)


class FluxFromImage(Flux):
    """Its run begins at the second step."""

    pipeline_class, window = diffusers.FluxImg2ImgPipeline, (1, 2)

    def make_pipeline(self):
        pipeline = super().make_pipeline()
        self.prompts["image"] = normal((SAMPLES, 16, 4, 6), 9).to(self.device)  # as latents
        self.options["strength"] = 0.6
        return pipeline


class QwenImage(Job):
    """The last rollout has no padding, so the pipeline drops its mask."""

    def make_pipeline(self):
        self.options = {"true_cfg_scale": GUIDANCE}
        for prefix, lengths in (("", [2, 4, TEXT]), ("negative_", [1, 1, 3])):
            mask = torch.arange(TEXT) < torch.tensor(lengths)[:, None]
            self.prompts[f"{prefix}prompt_embeds_mask"] = mask.long().to(self.device)
        scheduler = FlowMatchRLScheduler(use_dynamic_shifting=True, shift_terminal=0.02)
        return diffusers.QwenImagePipeline(
            scheduler=scheduler, transformer=self.transformer("qwen_image"), **NO_ENCODERS
        )

    def predict(self, batch):
        negative, positive = self.under_both_prompts(
            self.pipeline.transformer,
            batch,
            hidden_states=batch.latents,
            timestep=batch.timesteps.to(batch.velocity.dtype) / 1000,
            img_shapes=[[(1, 2, 3)]] * len(batch),
        )
        mixed = guided(negative, positive)
        return mixed * (positive.norm(dim=-1, keepdim=True) / mixed.norm(dim=-1, keepdim=True))


class SD3(Job):
    """The pipeline runs guidance as one batch, and training as two."""

    has_pooled = True

    def make_pipeline(self):
        self.options = {"guidance_scale": GUIDANCE}
        return diffusers.StableDiffusion3Pipeline(
            scheduler=FlowMatchRLScheduler(shift=3.0),
            transformer=self.transformer("sd3.5", num_layers=2),
            **{x + n: None for x in ("text_encoder", "tokenizer") for n in ("", "_2", "_3")},
            vae=None,
        )

    def predict(self, batch):
        given = {"hidden_states": batch.latents, "timestep": batch.timesteps}
        return guided(*self.under_both_prompts(self.pipeline.transformer, batch, **given))


class Wan(Job):
    """As Wan 2.2: a timestep for each token, and another transformer after the first step."""

    def make_pipeline(self):
        self.options = {"guidance_scale": GUIDANCE, "num_frames": 5}
        unipc = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=3.0)
        return diffusers.WanPipeline(
            scheduler=FlowMatchRLScheduler.from_config(unipc.config),
            transformer=self.transformer("wan"),
            transformer_2=self.transformer("wan", ffn_dim=72),
            boundary_ratio=0.9,
            expand_timesteps=True,
            **NO_ENCODERS,
        )

    def batches(self, trajectory):
        """A batch goes to one of the transformers."""
        return (trajectory.select([2, 0, 1], step) for step in self.window)

    def predict(self, batch):
        is_noisy = batch.timesteps[0] >= 900
        model = self.pipeline.transformer if is_noisy else self.pipeline.transformer_2
        given = {"hidden_states": batch.latents.to(self.dtype), "timestep": batch.timesteps}
        return guided(*self.under_both_prompts(model, batch, **given))


class MiniMaxH3(Job):
    """The pipeline makes one sample. A training batch holds one step, and needs its audio too."""

    rollouts = ([0], [1], [2])
    batches = Wan.batches
    text = 1  # a CPU needs a product of one row to drift at this size

    def make_pipeline(self):
        self.audio, pipeline = [], MiniMaxH3CoreDenoiseStep().init_pipeline()
        pipeline.update_components(
            transformer=self.transformer("minimax_h3", in_channels=24),
            scheduler=MiniMaxH3RLScheduler(),
            audio_scheduler=MiniMaxH3RLScheduler(shift=3.0),
        )
        return pipeline

    def roll_out(self, samples):
        pipeline, generator = self.pipeline, torch.Generator().manual_seed(samples[0])
        self.calls = []  # for each step's layout and timesteps
        with ExitStack() as stack:
            stack.enter_context(
                pipeline.transformer.register_forward_pre_hook(
                    lambda _, args, kwargs: self.calls.append(kwargs), with_kwargs=True
                )
            )
            video, audio = (
                stack.enter_context(x.rollout(generator, window=list(self.window)))
                for x in (pipeline.scheduler, pipeline.audio_scheduler)
            )
            pipeline(
                prompt_embeds=self.prompts["prompt_embeds"][samples],
                text_token_tags=torch.ones(self.text, dtype=torch.int64),
                num_inference_steps=STEPS,
                generator=generator,
                height=32,
                width=32,
            )
        self.audio.append(audio)
        return video

    def predict(self, batch):
        given = self.calls[int(batch.steps[0])] | {
            "hidden_states": batch.latents,
            "audio_hidden_states": Trajectory.cat(self.audio).latents(batch.samples, batch.steps),
            "encoder_hidden_states": self.prompts["prompt_embeds"][batch.samples],
        }
        return self.pipeline.transformer(**given)[0].float()


def replayed(job):
    """Each training batch, with the velocity that training computes for it."""
    trajectory = Trajectory.cat(map(job.roll_out, job.rollouts))
    return [(batch, job.predict(batch)) for batch in job.batches(trajectory)]


def assert_ratios_are_1(job):
    results = replayed(job)
    assert sum(len(batch) for batch, _ in results) == SAMPLES * len(job.window)
    for batch, velocity in results:
        ratio = (batch.replay(velocity).logprob - batch.logprob).exp()
        assert_same_bits(velocity.detach(), batch.velocity)
        assert (ratio == 1).all()
        ratio.sum().backward()
    assert job.pipeline.transformer.proj_out.lora_B["default"].weight.grad.any()


@pytest.mark.parametrize("make", [Flux, FluxFromImage, QwenImage, SD3, Wan, MiniMaxH3])
def test_the_first_ratio_is_exactly_1(make, device):
    """The control is in float32, since in 16 bits a model this small may round its drift away."""
    control = replayed(make(torch.float32, device))
    assert not all(torch.equal(velocity, batch.velocity) for batch, velocity in control)
    for dtype in (torch.float32, torch.bfloat16):
        job = make(dtype, device)
        patch(job.pipeline, on_uncovered="raise")
        assert_ratios_are_1(job)


@pytest.mark.parametrize("make", [Flux, QwenImage, Wan])
def test_float32_masters_whose_latents_narrow_after_the_first_step(make, device):
    job = make(torch.float32, device)
    patch(job.pipeline, dtype=torch.bfloat16, on_uncovered="raise")
    assert_ratios_are_1(job)
