"""What `samebits bench` times, and how it calls the peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Benchmark, Inputs, Peer, Traffic
from samebits.sigma_h3 import (
    SigmaSchedule,
    oracle,
    schedule_from_sigmas,
    sde_step,
    sigma_schedule,
    sigma_schedules,
    step,
)

_BF16, _FP32 = torch.bfloat16, torch.float32
_LATENTS = (4, 43690, 96)  # 16.8 million values, in samples that end inside a tile
_INDEX = 10


def _cpu_build(num_points: int, shift: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The usual way, which leaves its result on the host."""
    base = torch.linspace(1, 0, num_points)
    sigmas = (shift * base / (1 + (shift - 1) * base)).unique_consecutive()
    return sigmas, 1 - sigmas[:-1]


def _cpu_build_and_copy(num_points: int, shift: float, device: torch.device) -> list[Tensor]:
    return [part.to(device) for part in _cpu_build(num_points, shift, device)]


def _both_built_and_copied(num_points: int, device: torch.device) -> list[list[Tensor]]:
    return [_cpu_build_and_copy(num_points, shift, device) for shift in (12.0, 3.0)]


def _diffusers() -> Callable[..., Any]:
    from diffusers import MiniMaxH3Scheduler

    scheduler = MiniMaxH3Scheduler()

    def run(num_points: int, shift: float, device: torch.device) -> tuple[Tensor, Tensor]:
        scheduler.set_shift(shift)
        scheduler.set_timesteps(num_points, device)
        return scheduler.sigmas, scheduler.timesteps

    return run


def _schedule(num_points: int) -> Benchmark:
    return Benchmark(
        f"schedule {num_points}",
        sigma_schedule,
        lambda device: {"num_points": num_points, "shift": 12.0, "device": device},
        _cpu_build_and_copy,
        Traffic(0, 8 * num_points),
        peers={"CPU build": Peer(lambda: _cpu_build), "diffusers": Peer(_diffusers)},
        small=num_points <= 1000,
        compiled=False,
        tolerance=1e-6,
    )


def _latents(dtypes: dict[str, torch.dtype], device: torch.device) -> Inputs:
    sigmas = oracle.sigma_schedule(50, 12.0, torch.device("cpu")).sigmas
    # Shapes alone don't do for a schedule, whose values are checked.
    schedule = schedule_from_sigmas(sigmas, device="cpu" if device.type == "meta" else device)
    tensors = {name: torch.randn(_LATENTS, dtype=x, device=device) for name, x in dtypes.items()}
    return {"schedule": schedule, "index": _INDEX, **tensors}


def _eager_step(
    schedule: SigmaSchedule, index: int, sample: Tensor, velocity: Tensor, form: str, **noise: Any
) -> Tensor:
    if form != "blend":
        wide = oracle.step(schedule, index, sample.float(), velocity.float(), form=form, **noise)
        return wide.to(sample.dtype)
    ratio = schedule.sigmas[index + 1] / schedule.sigmas[index]
    clean = sample + (1 - schedule.timesteps[index].to(sample.dtype)) * velocity
    return (ratio * sample.float() + (1 - ratio) * clean.float()).to(sample.dtype)


def _eager_sde(sample: Tensor, velocity: Tensor, **options: Any) -> tuple[Tensor, ...]:
    drawn, *rest = oracle.sde_step(sample=sample.float(), velocity=velocity.float(), **options)
    return drawn.to(sample.dtype), *rest


def _scores(function: Callable[..., Any], **inputs: Any) -> tuple[Tensor, Tensor]:
    """A replay's results, of which the loss uses the log-prob."""
    _, logprob, mean, _ = function(**inputs)
    return logprob, mean.detach()


def _bytes(*dtypes: torch.dtype) -> int:
    return torch.Size(_LATENTS).numel() * sum(dtype.itemsize for dtype in dtypes)


def _name(what: str, dtype: torch.dtype) -> str:
    return f"{what} {'x'.join(map(str, _LATENTS))} {str(dtype).removeprefix('torch.')}"


def _step(form: str, dtype: torch.dtype) -> Benchmark:
    dtypes = {"sample": dtype, "velocity": dtype} | (
        {"noise": _FP32} if form == "stochastic" else {}
    )
    return Benchmark(
        _name(f"step {form}", dtype),
        partial(step, form=form),
        partial(_latents, dtypes),
        partial(_eager_step, form=form),
        Traffic(_bytes(*dtypes.values()), _bytes(dtype)),
    )


def _sde(mode: str, dtype: torch.dtype, **changes: str) -> Benchmark:
    options: Inputs = {"kind": "flow_grpo", "noise_level": 0.7, **changes}
    run, eager = (partial(f, **options) for f in (sde_step, _eager_sde))
    name = _name(" ".join(("sde_step", mode, *changes.values())), dtype)
    read = _bytes(dtype, dtype, dtype)
    given = "noise" if mode == "sampling" else "next_sample"
    inputs = partial(_latents, dict.fromkeys(("sample", "velocity", given), dtype))
    if mode == "sampling":
        return Benchmark(name, run, inputs, eager, Traffic(read, _bytes(dtype, _FP32)))
    return Benchmark(
        name,
        partial(_scores, run),
        inputs,
        partial(_scores, eager),
        Traffic(read, _bytes(_FP32)),
        Traffic(_bytes(dtype, _FP32), _bytes(dtype)),
        differentiable=("velocity",),
    )


BENCHMARKS = [
    *(_schedule(num_points) for num_points in (25, 50, 1000, 1_000_000)),
    Benchmark(
        "schedules 50 video and audio",
        sigma_schedules,
        lambda device: {"num_points": 50, "device": device},
        _both_built_and_copied,
        Traffic(0, 16 * 50),
        compiled=False,
        tolerance=1e-6,
    ),
    _step("blend", _BF16),
    _step("blend", _FP32),
    _step("velocity", _BF16),
    _step("stochastic", _BF16),
    _sde("sampling", _BF16),
    _sde("sampling", _FP32),
    _sde("replay", _BF16),
    _sde("replay", _BF16, kind="cps", velocity_toward="noise"),
]
