"""Prints the CPU times in docs/benchmarks.md: multiples of float32 `F.linear`, at one thread."""

import time
from collections.abc import Callable
from functools import partial
from timeit import Timer

import torch
from torch.nn import functional

from samebits.matmul import linear

WEIGHTS = ((192, 576), (576, 576), (1536, 576), (576, 1536), (49152, 576))  # SmolLM2-135M's
ROWS, DTYPES = (1, 512), (torch.float32, torch.bfloat16)


def best_times(calls: list[Callable[[], object]], repeats: int) -> list[float]:
    """In turns and in CPU time, so that other work on the machine counts for little."""
    timers = [Timer(call, timer=time.thread_time) for call in calls]
    rounds = [[timer.timeit(repeats) for timer in timers] for _ in range(7)]
    return [min(times) for times in zip(*rounds, strict=True)]


def ratios(m: int, n: int, k: int) -> list[float]:
    x, weight = torch.randn(m, k), torch.randn(n, k)
    ours = [partial(linear, x.to(dtype), weight.to(dtype)) for dtype in DTYPES]
    repeats = 1 + 10**7 // (m * n * k)
    theirs, *times = best_times([partial(functional.linear, x, weight), *ours], repeats)
    return [each / theirs for each in times]


if __name__ == "__main__":
    torch.set_num_threads(1)
    names = [f"M = {m}, {str(dtype).removeprefix('torch.')}" for m in ROWS for dtype in DTYPES]
    print(f"| N x K | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for n, k in WEIGHTS:
        cells = [f"{ratio:.1f}" for m in ROWS for ratio in ratios(m, n, k)]
        print(f"| {n} x {k} | {' | '.join(cells)} |")
