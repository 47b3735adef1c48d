"""Times a benchmark's contenders in turns, so that heat and clocks treat all alike."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from samebits.core.bench.clock import Clock
from samebits.core.bench.contenders import Workload, checked_contenders
from samebits.core.bench.limit import bare_traffic
from samebits.core.suite import Benchmark, Peer, Suite

LIMIT = "memory limit"
_SLOW_MICROSECONDS = 30_000  # such a call sits out two rounds in three


@dataclass(frozen=True)
class Timing:
    """Medians in microseconds. A CPU has wall time only."""

    wall_us: float
    gpu_us: float | None
    peak_bytes: int | None
    share_of_limit: float


@dataclass
class Entry:
    contender: str
    ours: bool
    problem: str = ""  # why it, or its backward, wasn't timed
    timings: dict[str, Timing] = field(default_factory=dict)  # "forward", "with backward"


@dataclass
class _Series:
    entry: Entry
    direction: str
    call: Callable[[], object]
    restore: Callable[[], object] | None = None
    wall: list[float] = field(default_factory=list)
    gpu: list[float] = field(default_factory=list)


def run_benchmark(
    suite: Suite,
    benchmark: Benchmark,
    device: torch.device,
    backends: Sequence[str],
    peers: Mapping[str, Peer],
    rounds: int,
) -> list[Entry]:
    workload, limit = Workload(benchmark, device), Entry(LIMIT, ours=False)
    entries = [limit]
    series = [_Series(limit, "forward", bare_traffic([benchmark.forward], device))]
    if benchmark.backward:
        both = bare_traffic([benchmark.forward, benchmark.backward], device)
        series.append(_Series(limit, "with backward", both))
    for contender in checked_contenders(suite, workload, backends, peers):
        entries.append(entry := Entry(contender.name, contender.ours, contender.problem))
        if contender.run is None:
            continue
        restore = workload.refresh if contender.peer.overwrites_inputs else None
        series.append(_Series(entry, "forward", partial(workload.forward, contender.run), restore))
        if contender.with_backward:
            call = partial(workload.both, contender.run)
            series.append(_Series(entry, "with backward", call, restore))
    _measure(series, Clock(device), rounds, benchmark.period)
    return entries


def _measure(series: list[_Series], clock: Clock, rounds: int, period: int) -> None:
    for each in series:
        each.call()
    estimates = [clock.wall_time(each.call, 2) for each in series]
    for turn in range(rounds):
        for each, estimate in zip(series, estimates, strict=True):
            if estimate > _SLOW_MICROSECONDS and turn % 3:
                continue
            if clock.on_gpu:
                samples = [clock.gpu_time(each.call, estimate) for _ in range(period)]
                each.gpu.append(statistics.fmean(samples))
            repeats = period * clock.repeats_for(period * estimate)
            each.wall.append(clock.wall_time(each.call, repeats))
            if each.restore:
                each.restore()

    limits: dict[str, float] = {}
    for each in series:  # the limits come first
        wall = statistics.median(each.wall)
        gpu = statistics.median(each.gpu) if clock.on_gpu else None
        limit = limits.setdefault(each.direction, gpu or wall)
        peak = clock.peak_bytes(each.call) if clock.on_gpu else None
        each.entry.timings[each.direction] = Timing(wall, gpu, peak, limit / (gpu or wall))
