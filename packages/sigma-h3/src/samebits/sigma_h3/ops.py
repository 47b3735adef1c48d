"""The public steps and their gradients."""

from typing import NamedTuple

from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    check_choice,
    check_flag,
    check_number,
    check_plain_tensor,
)
from samebits.core.fast_path import fast_path
from samebits.core.layout import contiguous
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.sigma_h3 import calls, checks
from samebits.sigma_h3.calls import Scored, Transition, TransitionGrad, Update, Updated, UpdateGrad
from samebits.sigma_h3.contract import KINDS, MIN_TIMESTEP, SIGMA_H3, STEP_FORMS
from samebits.sigma_h3.schedules import SigmaSchedule


class SdeStep(NamedTuple):
    """A stochastic step's next sample and its log-prob, as `sde_step` returns them.

    Attributes:
        next_sample: in the sample's shape and dtype. In a replay, the tensor that was given.
        logprob: `[B]` in float32, the Gaussian log-density of `next_sample`, averaged over each
            sample's values.
        mean: that Gaussian's mean, in float32 and the sample's shape.
        std: its standard deviation, `[B]` in float32.
    """

    next_sample: Tensor
    logprob: Tensor
    mean: Tensor
    std: Tensor


@fast_path
def step(
    schedule: SigmaSchedule,
    index: int | Tensor,
    sample: Tensor,
    velocity: Tensor,
    *,
    form: str = "blend",
    noise: Tensor | None = None,
    velocity_toward: str = "data",
    validate: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Takes one denoising step of a flow model, from sigma number `index` to the next.

    It returns the next sample, with the bits of diffusers' `MiniMaxH3Scheduler.step`. Most other
    models need `velocity_toward="noise"`.

    Args:
        schedule: on the sample's device.
        index: an integer, or an integer tensor, `[]` or `[B]` with each sample's own.
        sample: float32, bfloat16 or float16. The result has its shape and dtype.
        velocity: the model's output, in any of the three dtypes.
        form: "blend" or "velocity", two roundings of the Euler step; or "stochastic", which noises
            `x0` to the next sigma.
        noise: standard normal values, for "stochastic" alone.
        velocity_toward: "data" if `x0 = sample + sigma * velocity`, as in MiniMax-H3. "noise" if
            `x0 = sample - sigma * velocity`, as in Flux, SD3, Qwen-Image and Wan.
        validate: on a GPU, wait and raise for a bad index in a tensor; else its sample is NaN.
        backend: "cuda", "triton" or "reference". None takes the fastest.
    """
    check_plain_tensor("sample", sample, FLOATS)
    checks.check_like_sample("velocity", velocity, sample)
    check_choice("form", form, STEP_FORMS)
    if noise is not None:
        if form != "stochastic":
            raise ValueError(f"noise is for form='stochastic' alone, got form={form!r}")
        checks.check_like_sample("noise", noise, sample)
    elif form == "stochastic":
        raise ValueError("form='stochastic' needs noise, standard normal in the sample's shape")
    sigmas, indices, index = checks.checked_position(schedule, index, sample)
    velocity = checks.toward_data(velocity, velocity_toward)
    dtypes = sample.dtype, velocity.dtype, None if noise is None else noise.dtype
    rule = index, 0.0, form
    validate = check_flag("validate", validate)
    call = Update(sample, velocity, noise, sigmas, indices, None, *rule, *dtypes, validate)
    return _step(call, backend).result


@fast_path
def scale_noise(
    sample: Tensor,
    timestep: float | Tensor,
    noise: Tensor,
    *,
    validate: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Mixes noise into a clean sample: `timestep * sample + (1 - timestep) * noise`.

    The result has the bits and the dtype of diffusers' `MiniMaxH3Scheduler.scale_noise`.

    Args:
        sample, noise: of one shape, each in float32, bfloat16 or float16.
        timestep: from 0 (noise) to 1 (clean). A tensor lines up with the sample's leading
            dimensions. As in diffusers, it is first rounded to the sample's dtype; a number isn't.
        validate: on a GPU, wait and raise for a bad timestep in a tensor; else its values are NaN.
    """
    check_plain_tensor("sample", sample, FLOATS)
    checks.check_like_sample("noise", noise, sample)
    timesteps = None
    if isinstance(timestep, Tensor):
        timesteps, timestep = checks.checked_timesteps(timestep, sample), 0.0
    rule = 0, check_number("timestep", timestep, MIN_TIMESTEP, 1.0), "scale_noise"
    dtypes = sample.dtype, None, noise.dtype
    validate = check_flag("validate", validate)
    call = Update(sample, None, noise, None, None, timesteps, *rule, *dtypes, validate)
    return _scale_noise(call, backend).result


@fast_path
def sde_step(
    schedule: SigmaSchedule,
    index: int | Tensor,
    sample: Tensor,
    velocity: Tensor,
    *,
    kind: str,
    noise_level: float,
    noise: Tensor | None = None,
    next_sample: Tensor | None = None,
    velocity_toward: str = "data",
    validate: bool = False,
    backend: str | None = None,
) -> SdeStep:
    """Takes or replays a stochastic denoising step, and gives its log-prob for RL.

    In the rollout pass `noise`, to draw the next sample. In training pass that `next_sample`: with
    the same velocity, a replay in any batch returns the rollout's bits.

    `logprob` and `mean` are differentiable in `velocity` and `sample`. The next sample is the
    policy's action, so it is a constant in both modes.

    Args:
        schedule, index, velocity, backend: as for `step`.
        sample: `[B, ...]` in float32, bfloat16 or float16.
        kind: "flow_grpo", "dance_grpo" or "cps", which is coefficient-preserving sampling.
        noise_level: above 0, and at most 1 for "cps".
        noise: standard normal values, to draw the next sample.
        next_sample: in place of `noise`, to score a sample that was drawn earlier.
        velocity_toward: "data" for MiniMax-H3, and "noise" for Flux, SD3, Qwen-Image, Wan and most
            others. The wrong one gives plausible log-probs and no error.
        validate: on a GPU, wait and raise for a bad index in a tensor, or a step that has no
            log-prob; else that sample's results are NaN.
    """
    check_plain_tensor("sample", sample, FLOATS)
    if sample.ndim == 0 or sample.shape[1:].numel() == 0:
        raise ValueError(f"sample must be [B, ...] with values to score, got {list(sample.shape)}")
    checks.check_like_sample("velocity", velocity, sample)
    check_choice("kind", kind, KINDS)
    if noise is None and next_sample is None:
        raise ValueError(
            "a step with no noise has no log-prob: give noise to sample, or next_sample to replay"
        )
    if next_sample is None:
        checks.check_like_sample("noise", noise, sample)
    elif noise is None:
        checks.check_like_sample("next_sample", next_sample, sample)
    else:
        raise ValueError("give noise to sample or next_sample to replay, not both")
    call = Transition(
        sample,
        checks.toward_data(velocity, velocity_toward),
        _constant(noise),
        _constant(next_sample),
        *checks.checked_position(schedule, index, sample),
        kind,
        checks.checked_noise_level(noise_level, kind),
        sample.dtype,
        velocity.dtype,
        check_flag("validate", validate),
    )
    drawn, logprob, mean, std = _sde_step(call, backend)
    scored = call.next_sample if drawn is None else drawn
    assert scored is not None
    return SdeStep(scored, logprob, mean, std)


def _constant(tensor: Tensor | None) -> Tensor | None:
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def _update_gradient(backward: Backward[Update, Updated]) -> dict[str, Tensor | None]:
    call, needs = backward.call, backward.needs
    grads = backward.run(
        UpdateGrad(
            backward.grads.result,
            call.sigmas,
            call.indices,
            call.timesteps,
            call.step_index,
            call.timestep,
            call.form,
            call.sample_dtype,
            "sample" in needs,
            call.velocity_dtype if "velocity" in needs else None,
            call.noise_dtype if "noise" in needs else None,
        )
    )
    return dict(zip(("sample", "velocity", "noise"), grads, strict=True))


def _transition_gradient(backward: Backward[Transition, Scored]) -> dict[str, Tensor | None]:
    call, out, upstream = backward.call, backward.out, backward.grads
    scored = call.next_sample if out.drawn is None else out.drawn
    assert scored is not None
    grads = backward.run(
        TransitionGrad(
            out.mean,
            scored,
            contiguous(upstream.logprob),
            upstream.mean,
            call.sigmas,
            call.indices,
            call.step_index,
            call.kind,
            call.noise_level,
            call.sample_dtype if "sample" in backward.needs else None,
            call.velocity_dtype if "velocity" in backward.needs else None,
        )
    )
    return dict(zip(("sample", "velocity"), grads, strict=True))


_UPDATE = Step("update", calls.allocate_updated, checks.check_update_values)
_UPDATE_GRADIENT = Gradient(
    Step("update_backward", calls.allocate_update_grads),
    _update_gradient,
    saves=("sigmas", "indices", "timesteps"),
)
_step = Op(SIGMA_H3, "step", _UPDATE, _UPDATE_GRADIENT)
_scale_noise = Op(SIGMA_H3, "scale_noise", _UPDATE, _UPDATE_GRADIENT)
_sde_step = Op(
    SIGMA_H3,
    "sde_step",
    Step("transition", calls.allocate_scored, checks.check_transition_values),
    Gradient(
        Step("transition_backward", calls.allocate_transition_grads),
        _transition_gradient,
        saves=("sigmas", "indices", "next_sample", "drawn", "mean"),
        constants=("drawn", "std"),
    ),
)
