"""Flow-GRPO on a toy flow model, whose on-policy ratio is exactly 1 in every shuffled minibatch.

The model works value by value, so that it is batch invariant too.
"""

import argparse
from functools import partial

import torch
from torch import Tensor

from samebits.sigma_h3 import SigmaSchedule, sde_step, sigma_schedule

GROUP, WIDTH, TARGET = 64, 8, 1.5
transition = partial(sde_step, kind="flow_grpo", noise_level=0.7)


def velocity_of(guess: Tensor, schedule: SigmaSchedule, index: Tensor, sample: Tensor) -> Tensor:
    """Heads for `guess`, the model's idea of the data."""
    return (guess - sample.float()) / schedule.sigmas[index, None]


@torch.no_grad()
def roll_out(guess: Tensor, schedule: SigmaSchedule) -> tuple[list[Tensor], Tensor]:
    """Every transition's index, sample, next sample and log-prob, and each rollout's reward."""
    sample = torch.randn(GROUP, WIDTH, dtype=torch.bfloat16, device=guess.device)
    history = []
    for number in range(schedule.num_model_evals):
        index = torch.full((GROUP,), number, device=guess.device)
        velocity = velocity_of(guess, schedule, index, sample)
        drawn = transition(schedule, index, sample, velocity, noise=torch.randn_like(sample))
        history.append((index, sample, drawn.next_sample, drawn.logprob))
        sample = drawn.next_sample
    reward = -(sample.float() - TARGET).square().mean(1)
    return [torch.cat(column) for column in zip(*history, strict=True)], reward


def train(device: torch.device, rounds: int) -> None:
    torch.manual_seed(0)
    schedule = sigma_schedule(6, 3.0, device=device)
    guess = torch.zeros(WIDTH, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([guess], lr=0.1)
    for number in range(rounds):
        history, reward = roll_out(guess, schedule)
        advantage = ((reward - reward.mean()) / reward.std()).repeat(schedule.num_model_evals)
        drift = 0.0
        for rows in torch.randperm(len(advantage), device=device).split(100):
            index, sample, next_sample, old_logprob = (column[rows] for column in history)
            velocity = velocity_of(guess, schedule, index, sample)
            replay = transition(schedule, index, sample, velocity, next_sample=next_sample)
            ratio = (replay.logprob - old_logprob).exp()
            (-advantage[rows] * ratio).sum().backward()
            drift = max(drift, (ratio - 1).abs().max().item())
        optimizer.step()
        optimizer.zero_grad()
        print(f"round {number}: reward {reward.mean():.3f}, largest |ratio - 1| {drift}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    train(torch.device(arguments.device), arguments.rounds)
