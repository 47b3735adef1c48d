"""The RL schedulers and their trajectories, around a model whose bits ignore the batch."""

import copy
import pickle

import pytest
import torch

from samebits.core import use_backend
from samebits.core.testing import assert_same_bits, normal
from samebits.sigma_h3 import Trajectory

BF16, FP32 = torch.bfloat16, torch.float32
STEPS, SHAPE = 5, (3, 8)
X = torch.ones(2, *SHAPE)


@pytest.fixture
def integration():
    from samebits.sigma_h3.integrations import diffusers

    return diffusers


@pytest.fixture
def flow(integration):
    return integration.FlowMatchRLScheduler(shift=3.0)


@pytest.fixture(params=["flow", "h3"])
def scheduler(request, integration, flow):
    return flow if request.param == "flow" else integration.MiniMaxH3RLScheduler(shift=3.0)


def seeded(seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def start(scheduler, device="cpu", steps=STEPS):
    scheduler.set_timesteps(steps + ("MiniMax" in type(scheduler).__name__), device=device)
    return scheduler.timesteps


def model(x, timesteps, dtype=BF16):
    return (x.float().flip(1) * 0.7 + timesteps.view(-1, 1, 1) * 2.0**-10).to(dtype)


def denoise(scheduler, seeds, device="cpu", dtypes=(BF16, BF16), begin=0, steps=STEPS):
    x = torch.stack([normal(SHAPE, seed, dtype=dtypes[0]) for seed in seeds]).to(device)
    timesteps = start(scheduler, device, steps)
    scheduler.set_begin_index(begin)
    for timestep in timesteps[begin:]:
        x = scheduler.step(model(x, timestep, dtypes[1]), timestep, x).prev_sample
    return x


def roll_out(scheduler, seeds, *run, begin=0, steps=STEPS, **options):
    with scheduler.rollout(seeded(seeds), **options) as trajectory:
        result = denoise(scheduler, seeds, *run, begin=begin, steps=steps)
    return trajectory, result


def assert_replays(batch, dtype=BF16):
    replayed = batch.replay(model(batch.latents, batch.timesteps, dtype))
    assert_same_bits(replayed.logprob, batch.logprob)
    assert batch.logprob.isfinite().all()


def tensors(batch):
    return [batch.steps, batch.latents, batch.velocity, batch.next_latents, batch.logprob]


@pytest.mark.parametrize("kind", ["flow_grpo", "dance_grpo", "cps"])
def test_any_steps_of_any_rollouts_replay_in_one_batch(scheduler, kind, backend, device):
    first, _ = roll_out(scheduler, [0, 1], device, kind=kind, window=range(2))
    second, _ = roll_out(scheduler, [2], device, kind=kind, window=[1, 3])
    start(scheduler, device, 9)
    joined, seen = Trajectory.cat([first, second]), []
    for batch in joined.batches(4, shuffle=torch.Generator().manual_seed(0)):
        with use_backend("reference"):
            assert_replays(batch)
        assert_replays(batch)
        seen += zip(batch.samples.tolist(), batch.steps.tolist(), strict=True)
    assert seen != sorted(seen) == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 1), (2, 3)]


def test_a_samples_trajectory_does_not_depend_on_its_batch(scheduler, device):
    together, results = roll_out(scheduler, [5, 6, 7], device, window=[1, 2, 4])
    alone, result = roll_out(scheduler, [6], device, window=[1, 2, 4])
    assert_same_bits(results[1:2], result)
    assert_same_bits(*(tensors(x.select(at, [4, 1])) for x, at in ((together, 1), (alone, 0))))
    with scheduler.rollout(seeded([8]), window=[1, 2, 4]):
        assert not torch.equal(denoise(scheduler, [6], device), result)


def test_the_noise_is_each_generators_own(scheduler, device):
    generators = [torch.Generator(device).manual_seed(3), torch.Generator().manual_seed(4)]
    expected = [
        torch.randn(SHAPE, generator=x.clone_state(), device=x.device).to(device)
        for x in generators
    ]
    before = torch.get_rng_state()
    with scheduler.rollout(generators, window=[2]) as trajectory:
        denoise(scheduler, [0, 1], device, (FP32, FP32))
    batch = trajectory.select([0, 1], 2)
    _, _, mean, std = batch.replay(batch.velocity)
    torch.testing.assert_close((batch.next_latents - mean) / std[0], torch.stack(expected))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("dtypes", [(FP32, BF16), (BF16, FP32), (BF16, torch.float16)], ids=str)
def test_the_logprob_is_that_of_the_latents_that_go_on(scheduler, dtypes, device):
    trajectory, result = roll_out(scheduler, [0, 1], device, dtypes)
    assert result.dtype == denoise(scheduler, [0, 1], device, dtypes).dtype
    batch = trajectory.select(1, range(STEPS))
    went_on = torch.cat([trajectory.latents(1, range(1, STEPS)), result[1:]])
    assert_same_bits(batch.next_latents, went_on)
    assert_replays(batch, dtypes[1])


def test_steps_outside_the_window_are_the_originals(scheduler):
    original = next(x for x in type(scheduler).__mro__ if x.__module__.startswith("diffusers"))
    original = original.from_config(scheduler.config)
    trajectory, _ = roll_out(scheduler, [0, 1], window=range(1, 3))
    for step, timestep in enumerate(start(original)[:-1]):
        x = trajectory.latents([0, 1], step)
        expected = original.step(model(x, timestep), timestep, x).prev_sample
        assert torch.equal(trajectory.latents([0, 1], step + 1), expected) == (step not in (1, 2))
    assert_same_bits(trajectory.timesteps, original.timesteps)


def test_by_default_every_step_that_can_have_noise_has(scheduler):
    assert roll_out(scheduler, [0])[0].stochastic_steps() == [0, 1, 2, 3, 4]
    assert roll_out(scheduler, [0], kind="cps")[0].stochastic_steps() == [0, 1, 2, 3]
    late, _ = roll_out(scheduler, [0], begin=2)  # as image-to-image starts
    assert late.stochastic_steps() == [2, 3, 4]
    assert_replays(next(late.batches(8)))
    with pytest.raises(ValueError, match=r"sample 0 never took step 1; it took \[2, 3, 4\]"):
        late.select(0, 1)


@pytest.mark.parametrize(
    "config",
    [{"invert_sigmas": True}, {"use_karras_sigmas": True}, {"num_train_timesteps": 1}],
    ids=str,
)
def test_other_schedules_step_the_originals_way(integration, config):
    scheduler = integration.FlowMatchRLScheduler(**config)

    def run():
        x = normal((1, *SHAPE), 0)
        scheduler.set_timesteps(sigmas=[1.0, 0.7, 0.2])
        for timestep in scheduler.timesteps:
            x = scheduler.step(x.flip(1), timestep, x).prev_sample
        return x

    with scheduler.rollout(seeded([0]), noise_level=1e-5) as trajectory:
        result = run()
    assert trajectory.stochastic_steps() == [0, 1, 2]
    assert scheduler.velocity_toward == ("data" if "invert_sigmas" in config else "noise")
    torch.testing.assert_close(result, run(), atol=1e-3, rtol=0)


def test_a_replays_gradient_pulls_the_mean_toward_the_step_taken(scheduler, device):
    with torch.inference_mode():
        trajectory, _ = roll_out(scheduler, [0, 1], device, (FP32, FP32))
    batch = trajectory.select([1, 0], [3, 1])
    velocity = batch.velocity.clone().requires_grad_()
    batch.replay(velocity).logprob.sum().backward()
    assert (batch.replay(velocity + velocity.grad).logprob > batch.logprob).all()


def test_writing_over_a_steps_tensors_leaves_the_record_alone(scheduler):
    x, velocity = normal((2, 2, *SHAPE), 0)
    with scheduler.rollout(seeded([0, 1])) as trajectory:
        result = scheduler.step(velocity, start(scheduler)[0], x).prev_sample
    expected = tensors(trajectory.select([0, 1], 0))
    for tensor in (x, velocity, result, *tensors(trajectory.select([0, 1], 0))):
        tensor.zero_()
    assert_same_bits(tensors(trajectory.select([0, 1], 0)), expected)


def test_a_trajectory_can_be_stored_and_moved(scheduler, device):
    trajectory, _ = roll_out(scheduler, [0, 1], device)
    stored = pickle.loads(pickle.dumps(trajectory.to("cpu")))
    assert_replays(stored.select([1, 0], [0, 4]))
    assert_replays(stored.select(torch.tensor([1, 0]), 2).to(device))
    assert stored.to("meta").select(0, 0).latents.is_meta
    assert stored.select(0, 0).to("meta").steps.is_meta


def test_a_pickle_holds_each_value_once(flow):
    x = torch.ones(8, 4096)
    with flow.rollout(seeded(range(8))) as trajectory:
        for timestep in start(flow):
            flow.step(x, timestep, x)
    assert len(pickle.dumps(trajectory)) < 1.1 * 3 * STEPS * x.nbytes


@pytest.mark.parametrize(
    "convert", [float, torch.clone, torch.Tensor.double, lambda t: t.expand(2)]
)
def test_a_timestep_may_be_a_copy(flow, convert):
    with flow.rollout(seeded([0, 1])) as trajectory:
        for timestep in start(flow)[2:]:
            flow.step(X, convert(timestep), X)
    assert trajectory.stochastic_steps() == [2, 3, 4]


@pytest.mark.gpu
def test_later_steps_and_replays_never_wait(scheduler):
    x, timesteps = X.cuda(), start(scheduler, "cuda")
    generators = [torch.Generator("cuda").manual_seed(seed) for seed in range(2)]
    with scheduler.rollout(generators, window=[0, 2]) as trajectory:
        scheduler.step(x, timesteps[0], x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for timestep in timesteps[1:]:
                scheduler.step(x, timestep, x)
            batch = trajectory.select([0, 1], [2, 0])
            replayed = batch.replay(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(replayed.logprob, batch.logprob)


def test_a_config_of_the_other_convention_is_refused(integration, flow, tmp_path):
    h3 = integration.Upstream()
    h3.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="toward the data: use MiniMaxH3RLScheduler"):
        type(flow).from_config(h3.config)
    with pytest.raises(ValueError, match="toward the data"):
        type(flow).from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="toward the noise: use FlowMatchRLScheduler"):
        integration.MiniMaxH3RLScheduler.from_config(flow.config)


def test_wans_unipc_config_keeps_its_shift(flow):
    from diffusers import UniPCMultistepScheduler

    config = UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=5.0).config
    assert flow.from_config(config).shift == 5.0
    assert flow.from_config(config, shift=2.0).shift == 2.0
    assert flow.from_config(config, flow_shift=3.0).shift == 3.0
    assert flow.from_config(flow.from_config(config, shift=2.0).config).shift == 2.0


def test_the_patch_leaves_a_rollout_recording(integration):
    scheduler = integration.MiniMaxH3RLScheduler()
    with integration.patch(scheduler):
        assert_replays(roll_out(scheduler, [0])[0].select(0, 1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: (X[:, :2], t[1], X), ValueError, r"one shape, got \[2, 3, 8\] and \[2, 2, 8\]"),
        (lambda t: (X[:1], t[1], X), ValueError, "must have one shape"),
        (lambda t: (X[:, :2], t[1], X[:, :2]), ValueError, r"must keep the shape \[3, 8\]"),
        (lambda t: (X[:1], t[1], X[:1]), ValueError, "generators must have one for each sample"),
        (lambda t: (X, t[1] / 1000, X), ValueError, "timestep .* isn't in the schedule"),
        (lambda t: (X, t[1].bfloat16(), X), ValueError, "isn't in the schedule"),
        (lambda t: (X, float("nan"), X), ValueError, "timestep nan isn't in the schedule"),
        (lambda t: (X, t[3], X), ValueError, "is step 3 of the schedule, but the next step is 1"),
        (lambda t: (X, t[1:3], X), ValueError, "one value for the whole batch"),
        (lambda t: (X, 1, X), ValueError, "not an index"),
        (lambda t: (X.double(), t[1], X), TypeError, "model_output must have dtype"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(scheduler, change, error, message):
    def second_step(interruption):
        with scheduler.rollout(seeded([0, 1])) as trajectory:
            timesteps = start(scheduler)
            scheduler.step(X, timesteps[0], X)
            interruption(timesteps)
            scheduler.step(X, timesteps[1], X)
        return tensors(trajectory.select([0, 1], 1))

    def refused(timesteps):
        with pytest.raises(error, match=message):
            scheduler.step(*change(timesteps))

    assert_same_bits(second_step(refused), second_step(len))


def test_steps_are_checked_outside_a_rollout_too(scheduler):
    timesteps = start(scheduler)
    with pytest.raises(ValueError, match="must have one shape"):
        scheduler.step(X[:1], timesteps[0], X)
    with pytest.raises(ValueError, match=r"timestep 0\.5 isn't in the schedule"):
        scheduler.step(X, 0.5, X)
    denoise(scheduler, [0])
    with pytest.raises(RuntimeError, match="all 5 steps are taken"):
        scheduler.step(X, timesteps[0], X)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"generators": [0, 1]}, TypeError, "generators must be one torch.Generator a sample"),
        ({"generators": seeded([0]) * 2}, ValueError, "one generator twice"),
        ({"generators": torch.Generator()}, ValueError, "one for each sample: got 1"),
        ({"kind": "sde"}, ValueError, "kind must be"),
        ({"noise_level": 0}, ValueError, "no noise has no log-prob"),
        ({"kind": "cps", "noise_level": 1.2}, ValueError, "noise_level must be between"),
        ({"kind": "cps", "window": range(5)}, ValueError, "index 4, .* cps adds no noise"),
        ({"window": range(6)}, ValueError, "window has step 5, but this run takes steps 0 to 4"),
        ({"window": [-1]}, ValueError, "a step of window must be between 0"),
        ({"window": 3}, TypeError, "window must hold step indices"),
        ({"window": (1, 3)}, TypeError, r"give \[1, 3\] or range\(1, 3\)"),
    ],
)
def test_a_bad_rollout_is_named_before_its_first_step(scheduler, options, error, message):
    options = {"generators": seeded([0, 1])} | options
    with pytest.raises(error, match=message), scheduler.rollout(**options):
        denoise(scheduler, [0, 1])
    assert scheduler.step_index is None
    assert_replays(roll_out(scheduler, [0])[0].select(0, 1))


def test_a_rollout_is_one_run(scheduler):
    with scheduler.rollout(seeded([0])) as trajectory:
        with pytest.raises(RuntimeError, match="this trajectory is empty"):
            trajectory.select(0, 0)
        with pytest.raises(RuntimeError, match="already in a rollout"):
            roll_out(scheduler, [0])
        denoise(scheduler, [0], steps=2)
        for begin in (0, 3):
            with pytest.raises(RuntimeError, match="run the pipeline once in each"):
                denoise(scheduler, [0], begin=begin)


def test_a_copy_is_outside_the_rollout(scheduler):
    expected = denoise(scheduler, [0])
    with scheduler.rollout(seeded([0])):
        assert_same_bits(denoise(copy.deepcopy(scheduler), [0]), expected)
        assert not torch.equal(denoise(scheduler, [0]), expected)


def test_noise_that_has_no_logprob_is_refused(scheduler):
    with pytest.raises(ValueError, match="needs stochastic_sampling=False"):
        roll_out(scheduler.from_config(scheduler.config, stochastic_sampling=True), [0])


def test_per_token_timesteps_are_left_to_diffusers(flow, integration):
    def step(scheduler):
        timesteps = start(scheduler)
        return scheduler.step(X, timesteps[0], X, per_token_timesteps=timesteps[:3].expand(2, 3))[0]

    assert_same_bits(step(flow), step(integration.FlowMatchEulerDiscreteScheduler(shift=3.0)))
    with pytest.raises(ValueError, match="per_token_timesteps must be"), flow.rollout(seeded([0])):
        step(flow)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (
            lambda t: t.select([0, 1], [1, 3]),
            ValueError,
            r"step 3 of sample 1 had no noise.*\[1, 2\]",
        ),
        (lambda t: t.select(2, 1), ValueError, "samples must be between 0 and 1, got 2"),
        (lambda t: t.select(0, 5), ValueError, "steps must be between 0 and 4, got 5"),
        (lambda t: t.select(0, t.timesteps[1]), TypeError, "steps must be an integer"),
        (lambda t: t.select(torch.tensor([True, False]), 1), TypeError, "samples must be an int"),
        (lambda t: t.select([0, 1], [1, 2, 1]), ValueError, "one for each of the 2 samples, got 3"),
        (lambda t: t.select([], 1), ValueError, "samples is empty"),
        (lambda t: t.select(0, 1).replay(X), ValueError, r"recorded latents' shape \[1, 3, 8\]"),
        (lambda t: t.select(0, 1).replay((X,)), TypeError, "velocity must be a tensor"),
        (lambda t: t.batches(0), ValueError, "size must be between 1"),
        (lambda t: t.batches(2, shuffle=True), TypeError, "shuffle must be a torch.Generator"),
        (lambda t: Trajectory.cat([]), TypeError, "one Trajectory or more"),
    ],
)
def test_a_bad_replay_is_named(flow, use, error, message):
    trajectory, _ = roll_out(flow, [0, 1], window=[1, 2])
    with pytest.raises(error, match=message):
        use(trajectory)


def test_a_rollout_with_no_noise_has_nothing_to_replay(flow):
    with pytest.raises(ValueError, match="no step of this trajectory had noise"):
        roll_out(flow, [0], window=[], noise_level=0)[0].batches(1)


@pytest.mark.parametrize(
    ("change", "name"), [({"steps": 4}, "sigmas"), ({"noise_level": 0.5}, "noise_level")]
)
def test_only_alike_rollouts_are_joined(flow, change, name):
    with pytest.raises(ValueError, match=f"trajectories must agree in {name}"):
        Trajectory.cat([roll_out(flow, [0])[0], roll_out(flow, [1], **change)[0]])
