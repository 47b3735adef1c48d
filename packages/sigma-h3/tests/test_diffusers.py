"""Live comparisons with diffusers' `MiniMaxH3Scheduler`, on the CPU."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samebits.core.arguments import FLOATS
from samebits.core.testing import assert_same_bits, normal
from samebits.sigma_h3 import scale_noise, schedule_from_sigmas, sigma_schedule, step

CONFIGS = {
    "blend": {},
    "velocity": {"euler_update_form": "velocity"},
    "stochastic": {"stochastic_sampling": True},
}
DTYPE_PAIRS = list(product(FLOATS, FLOATS))

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def upstream():
    from diffusers import MiniMaxH3Scheduler

    return MiniMaxH3Scheduler


def assert_same_schedule(schedule, scheduler):
    assert_same_bits(schedule[:2], (scheduler.sigmas, scheduler.timesteps))
    assert schedule.num_model_evals == scheduler.num_inference_steps


@pytest.mark.parametrize("shift", [0.01, 0.5, 1.18, 1.32, 3.0, 8.03, 12.0, 1e4, 1e8])
def test_schedules(upstream, shift):
    """Needs a CPU with FMA: on another, diffusers' own bits differ."""
    scheduler = upstream(shift=shift)
    for num_points in (*range(2, 130), 1000, 4097, 100_003, 600_000):
        scheduler.set_timesteps(num_points)
        assert_same_schedule(sigma_schedule(num_points, shift), scheduler)


def test_the_largest_schedule(upstream):
    scheduler = upstream()
    scheduler.set_timesteps(2**24)
    assert_same_schedule(sigma_schedule(2**24, 12.0), scheduler)


@given(
    grid=st.sets(st.integers(1, 999), min_size=1, max_size=12),
    shift=st.none() | st.floats(0.1, 20),
    form=st.sampled_from([list, torch.tensor, lambda x: torch.tensor([x], dtype=torch.float64)]),
)
def test_explicit_sigmas(upstream, grid, shift, form):
    sigmas = form([point / 999 for point in sorted(grid | {0}, reverse=True)])
    scheduler = upstream(shift=shift or 12.0, shift_provided_sigmas=shift is not None)
    scheduler.set_timesteps(sigmas=sigmas)
    assert_same_schedule(schedule_from_sigmas(sigmas, shift=shift), scheduler)


@pytest.mark.parametrize("dtypes", DTYPE_PAIRS, ids=str)
@pytest.mark.parametrize("form", CONFIGS)
@pytest.mark.parametrize("shift", [1.18, 12.0])
def test_every_step_of_a_rollout(upstream, shift, form, dtypes):
    scheduler, schedule = upstream(shift=shift, **CONFIGS[form]), sigma_schedule(25, shift)
    scheduler.set_timesteps(25)
    theirs, ours = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    sample = normal((2, 7, 33), 0, dtype=dtypes[0])
    sample[0, 0, :3] = torch.tensor([-0.0, 1e-39, 1e-7])
    for index, timestep in enumerate(scheduler.timesteps):
        velocity = normal(sample.shape, 1 + index, dtype=dtypes[1])
        velocity[0, 0, :3] = torch.tensor([-0.0, 1e-38, 1e-6])
        expected = scheduler.step(velocity, timestep, sample, generator=theirs).prev_sample
        noise = torch.randn(sample.shape, generator=ours) if form == "stochastic" else None
        sample = step(schedule, index, sample, velocity, form=form, noise=noise)
        assert_same_bits(sample, expected, label=f"step {index}")


@pytest.mark.parametrize("dtypes", DTYPE_PAIRS, ids=str)
def test_scale_noise(upstream, dtypes):
    sample, noise = (normal((3, 5, 41), seed, dtype=dtype) for seed, dtype in enumerate(dtypes))
    times = normal((3, 5), 2, std=0.15) + 0.5
    tensors = (
        torch.tensor(0.999),
        times[:, 0],
        times,
        times[:1].double(),
        times[:, :1, None].half(),
    )
    for timestep in (0, 1, 0.999, 0.3, *tensors):
        expected = upstream().scale_noise(sample, timestep, noise)
        assert_same_bits(scale_noise(sample, timestep, noise), expected, label=str(timestep))
