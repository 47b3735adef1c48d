"""The public functions that build schedules."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.core.arguments import check_device
from samebits.core.errors import ArgumentTypeError
from samebits.core.library import tracing
from samebits.core.op import Op, Step
from samebits.sigma_h3.calls import Points, Table, allocate_table
from samebits.sigma_h3.contract import MAX_POINTS, SIGMA_H3
from samebits.sigma_h3.reference.schedule import count_on_host

Device = torch.device | str | int | None

_META = torch.device("meta")
_HOST_COUNT_LIMIT = 4096  # up to here, counting on the host costs little more than asking the GPU
_ROUNDS_TO_MINUS_ONE = 2.0**-25 - 1
_ROUNDS_TO_INFINITY = 2.0**128 - 2.0**103


class SigmaSchedule(NamedTuple):
    """The noise levels that a flow model's sampler steps through.

    Attributes:
        sigmas: `[M]` in float32, each step's share of noise. They fall, and end at 0.
        timesteps: `1 - sigmas[:-1]`, as MiniMax-H3 takes them, so 1 is clean.
        num_model_evals: the number of steps, `M - 1`.
    """

    sigmas: Tensor
    timesteps: Tensor
    num_model_evals: int


def sigma_schedule(
    num_points: int, shift: float, *, device: Device = None, backend: str | None = None
) -> SigmaSchedule:
    """Builds a schedule of evenly spaced sigmas from 1 to 0, bent by `shift`.

    It has the bits of diffusers' `MiniMaxH3Scheduler.set_timesteps`.

    Args:
        num_points: grid points, the final 0 included, and not model evaluations: 50 points
            make 49 evaluations, or fewer where neighbours round to the same sigma.
        shift: above 1 it puts more steps at high noise. H3 uses 12 for video and 3 for audio.
        device: where the schedule is built and returned. None is torch's default device.
        backend: "cuda", "triton" or "reference". None takes the fastest.
    """
    call = _points(check_device("device", device), _checked_num_points(num_points), shift)
    return _trimmed(call, _built(call, backend))


def sigma_schedules(
    num_points: int,
    shifts: Iterable[float] = (12.0, 3.0),
    *,
    device: Device = None,
    backend: str | None = None,
) -> tuple[SigmaSchedule, ...]:
    """One `sigma_schedule` for each shift: by default, H3's video and audio schedules."""
    if not isinstance(shifts, Iterable):
        raise TypeError(f"shifts must be a sequence of numbers, got {type(shifts).__name__}")
    where, count = check_device("device", device), _checked_num_points(num_points)
    calls = [_points(where, count, shift) for shift in shifts]
    tables = [_built(call, backend) for call in calls]  # all queued before any wait
    return tuple(_trimmed(call, table) for call, table in zip(calls, tables, strict=True))


def schedule_from_sigmas(
    sigmas: Sequence[float] | Tensor, *, shift: float | None = None, device: Device = None
) -> SigmaSchedule:
    """A schedule of explicit sigmas, which must fall strictly and end at 0.

    The host checks them, so passing a GPU tensor waits for it.

    Args:
        sigmas: taken verbatim, or with `shift` as a grid that is shifted in float64.
        device: where the schedule is returned. None is torch's default device.
    """
    where = check_device("device", device)
    if isinstance(sigmas, Tensor) and sigmas.is_complex():
        raise TypeError(f"sigmas must be real, got {sigmas.dtype}")
    try:
        wide = torch.as_tensor(sigmas, dtype=torch.float64, device="cpu").detach().flatten()
    except (TypeError, ValueError) as error:
        raise TypeError(f"sigmas must be a tensor or a sequence of numbers: {error}") from error
    if shift is not None:
        shift = _positive_shift(shift)
        wide = shift * wide / (1 + (shift - 1) * wide)
    values = wide.float()
    _check_falls_to_zero(values, "sigmas" if shift is None else f"sigmas shifted by {shift}")
    parts = (x.to(where, non_blocking=where.type == "cuda") for x in (values, 1 - values[:-1]))
    return SigmaSchedule(next(parts), next(parts), len(values) - 1)


def provably_distinct(num_points: int, shift: float) -> bool:
    """True only if the sigmas fall strictly.

    With u = 2^-24 and K = max(shift, 1 / shift), the bound puts neighbouring bases 14 K u apart
    or more, after their own rounding. The exact sigmas then differ by a factor of 14 u (14 K u for
    a shift below 1), and the four roundings move each by at most 4 u (4 K u).
    """
    return (num_points - 1) * max(shift, 1 / shift) <= 2**20


def _points(device: torch.device, num_points: int, shift: Any) -> Points:
    shift = _positive_shift(shift)
    if shift - 1 <= _ROUNDS_TO_MINUS_ONE:
        raise ValueError(
            f"shift {shift} gives a non-finite schedule: shift - 1 rounds to -1 in float32, so the "
            "first sigma divides by zero; it must be above 2^-25"
        )
    if shift >= _ROUNDS_TO_INFINITY:
        raise ValueError(f"shift {shift} gives a non-finite schedule: it overflows float32")
    return Points(device, num_points, shift, bool(provably_distinct(num_points, shift)))


def _built(call: Points, backend: str | None) -> Table:
    return allocate_table(call) if call.device == _META else _sigma_schedule(call, backend)


def _trimmed(call: Points, table: Table) -> SigmaSchedule:
    sigmas, timesteps, length = table
    if length is None:
        return SigmaSchedule(sigmas, timesteps, call.num_points - 1)
    cheap = call.device.type != "cpu" and call.num_points <= _HOST_COUNT_LIMIT
    if (cheap or length.is_meta) and not tracing():
        count = count_on_host(call.num_points, call.shift)
    else:
        count = int(length)
    return SigmaSchedule(sigmas[:count], timesteps[: count - 1], count - 1)


def _checked_num_points(num_points: Any) -> int:
    if type(num_points) is not int:
        if isinstance(num_points, bool) or not isinstance(num_points, Integral):
            raise ArgumentTypeError(
                f"num_points must be an integer, got {type(num_points).__name__}"
            )
        num_points = int(num_points)
    if num_points < 2:
        raise ValueError(
            f"num_points must be at least 2, as it counts the final 0 too; got {num_points}"
        )
    if num_points > MAX_POINTS:
        raise ValueError(
            f"num_points must be at most 2^24, beyond which float32 can't count; got {num_points}"
        )
    return num_points


def _positive_shift(shift: Any) -> float:
    if type(shift) is not float:
        if isinstance(shift, bool) or not isinstance(shift, Real):
            raise TypeError(f"shift must be a number, got {type(shift).__name__}")
        try:
            shift = float(shift)
        except OverflowError as error:
            raise ValueError(f"shift gives a non-finite schedule: {error}") from error
    if not shift > 0:
        raise ValueError(f"shift must be positive, got {shift}")
    return shift


def _check_falls_to_zero(values: Tensor, name: str) -> None:
    if len(values) < 2:
        raise ValueError(f"{name} must hold at least two values, got {len(values)}")
    if not values.isfinite().all():
        raise ValueError(f"{name} must be finite in float32, got {values[~values.isfinite()][0]}")
    if len(rises := (values[1:] >= values[:-1]).nonzero()):
        at = int(rises[0])
        raise ValueError(
            f"{name} must fall strictly in float32, got {values[at]} at {at}, then {values[at + 1]}"
        )
    if values[-1] != 0:
        raise ValueError(f"{name} must end at 0, got {values[-1]}")


_sigma_schedule = Op(SIGMA_H3, "sigma_schedule", Step("build_schedule", allocate_table))
