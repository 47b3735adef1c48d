"""What `step`, `scale_noise` and `sde_step` compute, and what they refuse."""

import math
from itertools import product

import pytest
import torch

from samebits.core.testing import assert_same_bits, normal
from samebits.sigma_h3 import (
    SigmaSchedule,
    oracle,
    scale_noise,
    schedule_from_sigmas,
    sde_step,
    sigma_schedule,
    step,
)
from samebits.sigma_h3.contract import noise_parameter

KINDS = ["flow_grpo", "dance_grpo", "cps"]


def latents(shape, device, dtype=torch.float32):
    return [normal(shape, seed, dtype=dtype).to(device) for seed in range(3)]


def widened(schedule):
    return schedule._replace(sigmas=schedule.sigmas.double())


@pytest.mark.parametrize("form", ["blend", "velocity", "stochastic"])
def test_the_true_velocity_leads_to_the_data(form, backend, device):
    schedule = sigma_schedule(5, 12.0, device=device)
    sample, data, noise = latents((2, 40), device)
    for index in range(schedule.num_model_evals):
        velocity = (data - sample) / schedule.sigmas[index]
        given = noise if form == "stochastic" else None
        sample = step(schedule, index, sample, velocity, form=form, noise=given)
    torch.testing.assert_close(sample, data, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_on_policy_ratio_is_exactly_one(kind, dtype, backend, device):
    """Rollout takes one step at a time; training replays shuffled steps together."""
    schedule = sigma_schedule(5 if kind == "cps" else 4, 12.0, device=device)
    options = {"kind": kind, "noise_level": 0.7}
    sample, history = latents((2, 3, 40), device, dtype)[0], []
    for index in range(3):
        velocity, noise = (normal(sample.shape, 2 * index + n).to(sample) for n in (5, 6))
        drawn = sde_step(schedule, index, sample, velocity, noise=noise, **options)
        history.append((torch.full((2,), index, device=device), sample, velocity, *drawn))
        sample = drawn.next_sample
    order = [4, 1, 5, 0, 3]
    index, sample, velocity, *drawn = (torch.cat(x)[order] for x in zip(*history, strict=True))
    velocity.requires_grad_()
    replayed = sde_step(schedule, index, sample, velocity, next_sample=drawn[0], **options)
    assert_same_bits(list(replayed), drawn)
    assert (replayed.logprob - drawn[1]).exp().tolist() == [1.0] * 5
    assert [x.requires_grad for x in replayed] == [False, True, True, False]


@pytest.mark.parametrize("toward", ["data", "noise"])
@pytest.mark.parametrize("shift", [1.18, 1.32, 3.0, 12.0])
@pytest.mark.parametrize(
    ("kind", "noise_level"),
    [*product(KINDS, [0.05, 0.7]), *product(KINDS[:2], [1.5]), ("cps", 0.999), ("cps", 1.0)],
)
def test_every_step_is_close_to_the_papers_in_float64(kind, noise_level, shift, toward):
    schedule, index = sigma_schedule(50, shift), torch.arange(48 if kind == "cps" else 49)
    x, v, noise = latents((len(index), 500), "cpu")
    options = {"kind": kind, "noise_level": noise_level, "velocity_toward": toward}
    ours = sde_step(schedule, index, x, v.requires_grad_(), noise=noise, **options)
    wide = x.double(), v.detach().double().requires_grad_()
    scored = ours.next_sample.double()
    exact = oracle.sde_step(widened(schedule), index, *wide, next_sample=scored, **options)
    torch.testing.assert_close(ours.std.double(), exact.std, rtol=2e-7, atol=0)
    torch.testing.assert_close(ours.mean.double(), exact.mean, rtol=0, atol=2e-6)
    # A float32 mean is off by about 1e-7, which the residual sees relative to the deviation.
    slack = 1e-6 + 1e-7 / exact.std
    assert ((ours.logprob - exact.logprob).abs() <= slack).all()
    torch.autograd.backward([ours.logprob.sum(), exact.logprob.sum()])
    error = (v.grad - wide[1].grad).abs().amax(1) / wide[1].grad.abs().amax(1)
    assert (error <= 3 * slack).all()


@pytest.mark.parametrize("toward", ["data", "noise"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_keeps_the_noise_that_the_next_sigma_stands_for(kind, toward):
    """Needs no formula: from `(1 - s) * data + s * noise`, the true velocity must lead to the same
    mixture at the next sigma. The wrong direction doesn't."""
    schedule, data = schedule_from_sigmas([0.6, 0.58, 0.0]), 2.0
    first, fresh, _ = latents((1, 200_000), "cpu")
    x = 0.4 * data + 0.6 * first
    velocity = data - first if toward == "data" else first - data

    def moments(direction):
        options = {"kind": kind, "noise_level": 0.5, "velocity_toward": direction}
        y = sde_step(schedule, 0, x, velocity, noise=fresh, **options).next_sample
        return y.mean().item(), y.std().item()

    assert moments(toward) == pytest.approx((0.42 * data, 0.58), abs=4e-3)
    assert abs(moments("noise" if toward == "data" else "data")[0] - 0.42 * data) > 0.05


@pytest.mark.parametrize("form", ["blend", "velocity"])
def test_a_velocity_toward_the_noise_leads_to_the_data_too(form, backend, device):
    schedule, (sample, data, _) = (
        schedule_from_sigmas([1, 0], device=device),
        latents((2, 40), device),
    )
    result = step(schedule, 0, sample, sample - data, form=form, velocity_toward="noise")
    torch.testing.assert_close(result, data, atol=1e-6, rtol=0)


def test_cps_at_full_noise_is_the_stochastic_form():
    schedule, (x, v, noise) = sigma_schedule(6, 3.0), latents((2, 40), "cpu")
    drawn = sde_step(schedule, 2, x, v, kind="cps", noise_level=1, noise=noise).next_sample
    expected = step(schedule, 2, x, v, form="stochastic", noise=noise)
    torch.testing.assert_close(drawn, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("level", [1e-18, 1e-4, 0.3, 0.7, 1.0])
def test_the_series_for_cps_is_one_minus_the_cosine(level):
    expected = 2 * math.sin(level * math.pi / 4) ** 2
    assert noise_parameter("cps", level) == pytest.approx(expected, rel=1e-15, abs=0)


def test_the_logprob_scores_the_rounded_sample(backend, device):
    """At this noise level, rounding to bfloat16 is larger than the noise."""
    x, v, noise = latents((2, 300), device, torch.bfloat16)
    schedule = sigma_schedule(10, 3.0, device=device)
    drawn = sde_step(schedule, 3, x, v, kind="dance_grpo", noise_level=1e-3, noise=noise)
    density = torch.distributions.Normal(drawn.mean.double(), drawn.std.double()[:, None])
    expected = density.log_prob(drawn.next_sample.double()).mean(1)
    assert (expected < -5).all()
    torch.testing.assert_close(drawn.logprob.double(), expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("shift", [1.18, 1.32])
@pytest.mark.parametrize("kind", KINDS)
def test_a_first_sigma_beside_one_acts_as_one(kind, shift, backend, device):
    schedule = sigma_schedule(10, shift, device=device)
    assert 0 < abs(schedule.sigmas[0].item() - 1) < 1e-6
    at_one = schedule_from_sigmas([1.0, *schedule.sigmas[1:].tolist()], device=device)
    x, v, noise = latents((2, 64), device)
    near, exact = (
        sde_step(each, 0, x, v, kind=kind, noise_level=0.7, noise=noise)
        for each in (schedule, at_one)
    )
    torch.testing.assert_close(near, exact, rtol=0, atol=1e-5)
    assert (near.std < 1).all()


def test_only_the_first_step_takes_the_next_sigma_as_denominator(backend, device):
    schedule = schedule_from_sigmas([1.0, 1 - 2**-17, 0.5, 0.0], device=device)
    later = schedule_from_sigmas([1 - 2**-15, 0.5, 0.0], device=device)
    x, v, noise = latents((1, 8), device)
    for each, index, variance in ((schedule, 0, 1.0), (schedule, 1, 2**16), (later, 0, 2**14)):
        std = sde_step(each, index, x, v, kind="flow_grpo", noise_level=1.0, noise=noise).std
        assert std.item() == pytest.approx(math.sqrt(variance), rel=1e-4)


def test_a_step_may_be_written_over_its_sample_before_backward(backend, device):
    x, v, _ = latents((2, 16), device)
    x[:] = step(schedule_from_sigmas([1, 0.75, 0], device=device), 0, x, v.requires_grad_())
    x.sum().backward()
    assert v.grad.unique().tolist() == [0.25]


def test_a_sample_with_no_upstream_gradient_gets_zeros(backend, device):
    x, v, y = latents((2, 16), device)
    y[1] = math.inf
    schedule, options = sigma_schedule(5, 3.0, device=device), {"kind": KINDS[0], "noise_level": 1}
    sde_step(schedule, 1, x, v.requires_grad_(), next_sample=y, **options).logprob[0].backward()
    assert v.grad[0].all()
    assert_same_bits(v.grad[1], torch.zeros(16))


NO_LOGPROB = [
    ([0.9, 0.5, 0.5, 0.0], "dance_grpo", r"index 1, .* no log-prob: sigma doesn't fall \(d >= 0\)"),
    ([0.9, 0.5, 0.6, 0.0], "flow_grpo", "no log-prob: sigma doesn't fall"),
    ([0.9, 0.5, -0.1, 0.0], "flow_grpo", "no log-prob: sigma falls below 0"),
    ([1.0, 1.0, 0.5, 0.0], "flow_grpo", "no log-prob: flow_grpo's noise is unbounded"),
    ([2.0, 1.5, 0.5, 0.0], "flow_grpo", "no log-prob: flow_grpo's noise is unbounded"),
    ([0.9, 1e-44, 0.0], "dance_grpo", "no log-prob: .* variance is 0 or infinite"),
    ([0.9, 0.5, 0.0], "cps", "no log-prob: cps adds no noise on a step to sigma 0"),
    ([0.9, 0.5, 0.6, 0.0], "cps", "no log-prob: sigma doesn't fall"),
]


def run_on_sigmas(sigmas, kind, device, **options):
    sigmas = torch.tensor(sigmas, device=device)
    schedule = SigmaSchedule(sigmas, 1 - sigmas[:-1], len(sigmas) - 1)
    x, v, noise = latents((2, 8), device)
    return sde_step(schedule, 1, x, v, kind=kind, noise_level=0.7, noise=noise, **options)


@pytest.mark.parametrize(("sigmas", "kind", "message"), NO_LOGPROB)
def test_a_step_with_no_logprob_raises(sigmas, kind, message, device):
    with pytest.raises(ValueError, match=message):
        run_on_sigmas(sigmas, kind, device, validate=device.type != "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(("sigmas", "kind", "message"), NO_LOGPROB)
def test_unvalidated_a_step_with_no_logprob_is_nan(sigmas, kind, message, backend, device):
    assert all(result.isnan().all() for result in run_on_sigmas(sigmas, kind, device))


@pytest.mark.parametrize("bad", [-1, 4, 2**40])
def test_bad_values_in_tensors_raise(bad, device):
    schedule, (x, v, noise) = sigma_schedule(5, 3.0, device=device), latents((2, 8), device)
    values, validate = torch.tensor([0, bad], device=device), device.type != "cpu"
    with pytest.raises(ValueError, match=f"index must be between 0 and 3, got {bad}"):
        step(schedule, values, x, v, validate=validate)
    with pytest.raises(ValueError, match=f"index must be between 0 and 3, got {bad}"):
        sde_step(schedule, values, x, v, kind=KINDS[0], noise_level=1, noise=v, validate=validate)
    with pytest.raises(ValueError, match=r"timestep must be between .* and 1"):
        scale_noise(x, values.float(), noise, validate=validate)


def test_a_first_timestep_just_below_zero_is_accepted(backend, device):
    first, (x, _, noise) = (
        sigma_schedule(10, 1.32, device=device).timesteps[0],
        latents((2, 8), device),
    )
    x, noise = x.float(), noise.float()
    assert first < 0
    for timestep in (first, first.item()):
        assert_same_bits(scale_noise(x, timestep, noise), first * x + (1 - first) * noise)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_unvalidated_bad_values_turn_only_their_samples_into_nan(backend, device):
    schedule, (x, v, noise) = sigma_schedule(5, 3.0, device=device), latents((5, 8), device)
    index = torch.tensor([-1, 3, 4, 2**32, -(2**63)], device=device)
    x.requires_grad_()
    results = [
        step(schedule, index, x, v),
        step(schedule, index, x, v, form="velocity"),
        step(schedule, index, x, v, form="stochastic", noise=noise),
        scale_noise(x, index / 3, noise),
        *sde_step(schedule, index, x, v, kind="flow_grpo", noise_level=0.7, noise=noise),
    ]
    grads = [
        torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in results if y.requires_grad
    ]
    for result in results + grads:
        assert result[1].isfinite().all()
        assert result[[0, 2, 3, 4]].isnan().all()


X = torch.zeros(2, 8)
STEP = {"schedule": schedule_from_sigmas([1, 0.5, 0]), "index": 0, "sample": X, "velocity": X}
VALID = {
    step: STEP,
    sde_step: STEP | {"kind": "flow_grpo", "noise_level": 0.7, "noise": X},
    scale_noise: {"sample": X, "timestep": 0.5, "noise": X},
}


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [
        (step, {"schedule": torch.ones(3)}, TypeError, "schedule must be a SigmaSchedule"),
        (step, {"schedule": SigmaSchedule(X, X, 1)}, ValueError, r"schedule.sigmas must be \[M\]"),
        (step, {"index": 2}, ValueError, "index must be between 0 and 1, got 2"),
        (step, {"index": -1}, ValueError, "index must be between 0 and 1, got -1"),
        (step, {"index": 0.0}, TypeError, "index must be an integer"),
        (step, {"index": torch.tensor(0.5)}, TypeError, "index must have dtype"),
        (step, {"index": torch.tensor([True, False])}, TypeError, "index must have dtype"),
        (step, {"index": torch.tensor([0, 0, 0])}, ValueError, r"one a sample, \[2\]; got \[3\]"),
        (step, {"velocity": X[:1]}, ValueError, "velocity must have the shape of sample"),
        (step, {"velocity": X.long()}, TypeError, "velocity must have dtype"),
        (step, {"form": "scale_noise"}, ValueError, "form must be 'blend', 'velocity' or"),
        (step, {"form": "stochastic"}, ValueError, "needs noise"),
        (step, {"noise": X}, ValueError, "noise is for form='stochastic' alone"),
        (sde_step, {"kind": "ddpo"}, ValueError, "kind must be 'flow_grpo', 'dance_grpo' or"),
        (sde_step, {"kind": "cps", "noise_level": 1.5}, ValueError, "noise_level .* and 1, got"),
        (sde_step, {"velocity_toward": "x0"}, ValueError, "velocity_toward must be 'data' or"),
        (step, {"velocity_toward": None}, ValueError, "velocity_toward must be 'data' or"),
        (sde_step, {"noise_level": 0}, ValueError, "no noise has no log-prob"),
        (sde_step, {"noise_level": -0.7}, ValueError, "noise_level must be between"),
        (sde_step, {"noise_level": math.nan}, ValueError, "noise_level must be between"),
        (sde_step, {"noise_level": X}, TypeError, "noise_level must be a number"),
        (sde_step, {"noise": None}, ValueError, "no noise has no log-prob"),
        (sde_step, {"next_sample": X}, ValueError, "not both"),
        (sde_step, {"noise": None, "next_sample": X.T}, ValueError, "next_sample must have the"),
        (sde_step, {"sample": X[:, :0]}, ValueError, "with values to score"),
        (sde_step, {"sample": X[0, 0]}, ValueError, r"sample must be \[B, ...\]"),
        (scale_noise, {"timestep": 999}, ValueError, "timestep must be between .* and 1"),
        (scale_noise, {"timestep": X[0]}, ValueError, "timestep must match the leading"),
        (scale_noise, {"timestep": X[..., None]}, ValueError, "timestep must match the leading"),
        (scale_noise, {"timestep": torch.ones(2).requires_grad_()}, ValueError, "detach it"),
    ],
)
def test_bad_arguments_are_named(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**VALID[function] | change)
