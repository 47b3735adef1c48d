"""Flow-GRPO on the LoRA adapters of a tiny Flux, through diffusers' own pipeline.

The weights are random, and the latents serve as 8 x 8 grey images. One prompt is rewarded for a
bright image, and the other for a dark one. The run is made twice: patched, and as diffusers has it.
It needs diffusers, peft and samebits-sigma-h3.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import torch
from diffusers import FluxPipeline, FluxTransformer2DModel
from peft import LoraConfig
from torch import Tensor

from samebits.models import patch
from samebits.sigma_h3 import Trajectory, Transitions
from samebits.sigma_h3.integrations.diffusers import FlowMatchRLScheduler

GROUP = 12  # samples of each prompt in a round
ROLLOUT_BATCH, TRAINING_BATCH = 12, 3
STEPS, WINDOW = 3, range(2)  # only the window's steps have noise, and are trained
PIXELS, SIDE = 64, 4  # the pipeline makes a token of every 16 x 16 pixels
CLIP = 1e-4


class Prompts(NamedTuple):
    """A row for each sample. A real run gets these from `encode_prompt`, once, and keeps them."""

    embeds: Tensor
    pooled: Tensor
    wants_bright: Tensor


class Round(NamedTuple):
    reward: float
    first_ratios: Tensor  # from before the round's update, so under the rollout's weights


def make_pipeline(device: str, dtype: torch.dtype) -> FluxPipeline:
    transformer = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=1,
        attention_head_dim=64,
        axes_dims_rope=(16, 24, 24),
    )
    transformer.type(dtype).to(device)
    targets = ["to_q", "to_k", "to_v", "to_out.0", "norm_out.linear", "proj_out"]
    transformer.add_adapter(LoraConfig(r=8, target_modules=targets))
    for parameter in transformer.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    transformer.enable_gradient_checkpointing()
    scheduler = FlowMatchRLScheduler(use_dynamic_shifting=True)
    pipeline = FluxPipeline(scheduler, None, None, None, None, None, transformer)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def make_prompts(device: str, dtype: torch.dtype) -> Prompts:
    two = torch.randn(2, 4, 4096).to(dtype), torch.randn(2, 768).to(dtype), torch.tensor([1, 0])
    return Prompts(*(x.repeat_interleave(GROUP, 0).to(device) for x in two))


def roll_out(pipeline: FluxPipeline, prompts: Prompts, seed: int) -> tuple[Trajectory, Tensor]:
    """The trajectories of all the samples, and their rewards."""
    trajectories, images = [], []
    for samples in torch.arange(2 * GROUP).split(ROLLOUT_BATCH):
        generators = [torch.Generator().manual_seed(seed + x) for x in samples.tolist()]
        with pipeline.scheduler.rollout(generators, window=WINDOW) as trajectory:
            output = pipeline(
                prompt_embeds=prompts.embeds[samples],
                pooled_prompt_embeds=prompts.pooled[samples],
                height=PIXELS,
                width=PIXELS,
                num_inference_steps=STEPS,
                generator=generators,
                output_type="latent",
            )
        trajectories.append(trajectory)
        images.append(output.images)
    brightness = torch.cat(images).float().mean((1, 2)).tanh()
    return Trajectory.cat(trajectories), brightness * (2 * prompts.wants_bright - 1)


def predict(transformer: FluxTransformer2DModel, batch: Transitions, prompts: Prompts) -> Tensor:
    """The call that the pipeline makes, with a timestep for each row."""
    latents = batch.latents
    positions = torch.cartesian_prod(torch.arange(1), torch.arange(SIDE), torch.arange(SIDE))
    return transformer(
        hidden_states=latents,
        timestep=batch.timesteps.to(batch.velocity.dtype) / 1000,  # it rounds before it divides
        encoder_hidden_states=prompts.embeds[batch.samples],
        pooled_projections=prompts.pooled[batch.samples],
        img_ids=positions.to(latents),
        txt_ids=latents.new_zeros(prompts.embeds.shape[1], 3),
    ).sample


def train(device: str, dtype: torch.dtype, rounds: int, *, patched: bool) -> Iterator[Round]:
    torch.manual_seed(0)
    pipeline, prompts = make_pipeline(device, dtype), make_prompts(device, dtype)
    if patched:
        patch(pipeline, on_uncovered="raise")
    transformer = pipeline.transformer
    optimizer = torch.optim.Adam([x for x in transformer.parameters() if x.requires_grad], 2e-2)
    shuffle, is_mixed = torch.Generator().manual_seed(0), dtype is torch.bfloat16
    for number in range(rounds):
        transformer.eval()
        trajectory, rewards = roll_out(pipeline, prompts, seed=number * 2 * GROUP)
        groups = rewards.view(2, GROUP)
        std, mean = torch.std_mean(groups, dim=1, keepdim=True)
        advantages = ((groups - mean) / (std + 1e-6)).flatten()

        transformer.train()
        ratios = []
        for batch in trajectory.batches(TRAINING_BATCH, shuffle=shuffle):
            with torch.autocast(batch.latents.device.type, enabled=is_mixed, dtype=torch.bfloat16):
                logprob = batch.replay(predict(transformer, batch, prompts)).logprob
            ratio, advantage = (logprob - batch.logprob).exp(), advantages[batch.samples]
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            (-gain.mean()).backward()
            ratios.append(ratio.detach())
        optimizer.step()
        optimizer.zero_grad()
        yield Round(rewards.mean().item(), torch.cat(ratios))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args(arguments)
    dtype = getattr(torch, options.dtype)
    for patched in (True, False):
        print("Patched:" if patched else "Unpatched:")
        run = train(options.device, dtype, options.rounds, patched=patched)
        for number, (reward, ratios) in enumerate(run, 1):
            print(
                f"  round {number:2}: reward {reward:+.3f}, {(ratios != 1).sum()} of {len(ratios)} "
                f"first ratios aren't 1, by up to {(ratios - 1).abs().max():.1e}"
            )


if __name__ == "__main__":
    main()
