import copy

import pytest
import torch

from samebits.core import trace
from samebits.core.patching import PatchError
from samebits.core.testing import assert_same_bits, normal

FORMS = [{}, {"euler_update_form": "velocity"}, {"stochastic_sampling": True}]


@pytest.fixture
def integration():
    from samebits.sigma_h3.integrations import diffusers

    return diffusers


@pytest.fixture(params=["class", "patch"])
def pair(request, integration):
    """Makes diffusers' scheduler and ours, from one config."""

    def make(**config):
        theirs = integration.Upstream(**config)
        if request.param == "class":
            return theirs, integration.MiniMaxH3Scheduler.from_config(theirs.config)
        ours = copy.deepcopy(theirs)
        integration.patch(ours)
        return theirs, ours

    return make


def rollout(scheduler, device, dtype=torch.bfloat16, begin=0, convert=lambda t: t):
    scheduler.set_shift(3.0)
    scheduler.set_timesteps(8, device=device)
    generator = torch.Generator().manual_seed(0)
    clean, noise = normal((2, 2, 5, 33), 0, dtype=dtype).to(device)
    seen = [scheduler.sigmas, scheduler.timesteps]
    sample = scheduler.scale_noise(clean, 0.3, noise)
    for seed, timestep in enumerate(scheduler.timesteps[begin:]):
        velocity = normal(sample.shape, seed, dtype=dtype).to(device)
        sample = scheduler.step(velocity, convert(timestep), sample, generator).prev_sample
        seen += [sample, torch.tensor([scheduler.step_index, scheduler.num_inference_steps])]
    return seen


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("config", FORMS, ids=str)
def test_a_rollout_has_diffusers_bits(pair, device, config, dtype):
    theirs, ours = pair(**config)
    with trace() as records:
        assert_same_bits(rollout(ours, device, dtype), rollout(theirs, device, dtype))
    assert [record.op for record in records] == ["sigma_schedule", "scale_noise"] + ["step"] * 7


@pytest.mark.parametrize("convert", [float, torch.clone, torch.Tensor.cpu])
def test_a_late_start_and_copied_timesteps(pair, device, convert):
    with trace() as records:
        assert_same_bits(*(rollout(each, device, begin=3, convert=convert) for each in pair()))
    assert [record.op for record in records].count("step") == 4


def test_what_has_no_kernel_still_has_diffusers_bits(pair, device):
    def unusual(scheduler):
        x = normal((2, 33), 0).to(device)
        scheduler.set_timesteps(sigmas=[1.0, 0.6, 0.3, 0.1, 0.0], device=device)
        scheduler.set_begin_index(1)
        return [
            scheduler.step(-x, 0.77, x, return_dict=False),
            scheduler.step(x[:1], scheduler.timesteps[2], x, return_dict=False),
            scheduler.step(-x, scheduler.timesteps[3], x.double(), return_dict=False),
            scheduler.scale_noise(x, 0.5, x[:1]),
        ]

    assert_same_bits(*map(unusual, pair(shift_provided_sigmas=True)))


@pytest.mark.gpu
def test_later_steps_never_wait(pair):
    scheduler, x = pair()[1], torch.ones(4, 33, device="cuda")
    scheduler.set_timesteps(8, device="cuda")
    scheduler.step(x, scheduler.timesteps[0], x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for timestep in scheduler.timesteps[1:]:
            scheduler.step(x, timestep, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert scheduler.step_index == 7


def test_gradients_and_errors(pair):
    def gradient(scheduler):
        x = normal((2, 33), 0).requires_grad_()
        with pytest.raises(ValueError, match="requires either"):
            scheduler.set_timesteps()
        scheduler.set_timesteps(5)
        for timestep, message in ((1, "integer indices"), (0.123, r"not in `self\.timesteps`")):
            with pytest.raises(ValueError, match=message):
                scheduler.step(x, timestep, x)
        return torch.autograd.grad(scheduler.step(x, scheduler.timesteps[2], x)[0].sum(), x)

    torch.testing.assert_close(*map(gradient, pair()))


def test_the_saved_config_is_diffusers_own(pair, tmp_path):
    for at, scheduler in enumerate(pair(shift=5.0, euler_update_form="velocity")):
        scheduler.save_pretrained(tmp_path / str(at))
    theirs, ours = (path.read_text() for path in tmp_path.glob("*/scheduler_config.json"))
    assert ours == theirs
    assert type(scheduler).from_pretrained(tmp_path / "0").shift == 5.0


def test_a_pipelines_schedulers(integration):
    from diffusers import MiniMaxH3Blocks

    pipeline = MiniMaxH3Blocks().init_pipeline()
    with pytest.raises(PatchError, match="found no MiniMaxH3Scheduler"):
        integration.patch(pipeline)
    pipeline.update_components(
        scheduler=integration.Upstream(), audio_scheduler=integration.MiniMaxH3Scheduler(shift=3.0)
    )
    with integration.patch(pipeline) as handle:
        with integration.patch(pipeline) as again:
            assert len(again.replaced) == 6
        rollout(pipeline.scheduler, "cpu")
    assert (handle.calls["scheduler.step"], handle.calls["audio_scheduler.step"]) == (7, 0)
    with trace() as records:
        rollout(pipeline.scheduler, "cpu")
    assert records == []


def test_an_unknown_version(integration, monkeypatch):
    scheduler = integration.Upstream()
    monkeypatch.setattr(integration.Upstream, "step", integration.Upstream.scale_noise)
    for adopt in (integration.MiniMaxH3Scheduler, lambda: integration.patch(scheduler)):
        with pytest.raises(PatchError, match="step has an unknown layout"):
            adopt()
