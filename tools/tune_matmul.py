"""Times candidate tiles and rules for matmul's Triton kernels on this GPU, beside cuBLAS.

For each benchmark it lists every plausible tile's forward time, as a multiple of the peer's. Then
it scores each rule, forward and with backward. It fails if a choice changes a bit.
"""

import argparse
import multiprocessing
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from audit import launch_uninitialised

from samebits.core.bench.clock import Clock
from samebits.core.bench.contenders import Workload
from samebits.core.suite import Benchmark
from samebits.core.testing import assert_same_bits
from samebits.core.testing.offline import compiling_only
from samebits.matmul.benchmarks import BENCHMARKS
from samebits.matmul.triton import tiles
from samebits.matmul.triton.tiles import TILES, Problem, Tile, choose_tile, fitted, loads

Rule = Callable[[Problem], Tile]
_HOST_MICROSECONDS = 400  # ample for Triton's launches, forward and backward

MORE_TILES = (
    Tile(16, 16, 256, 4, 8),
    Tile(16, 32, 128, 4, 8),
    Tile(16, 32, 256, 2, 4),
    Tile(16, 64, 256, 4, 5),
    Tile(16, 64, 128, 4, 4),
    Tile(16, 128, 128, 4, 4),
    Tile(32, 32, 128, 4, 6),
    Tile(32, 64, 128, 4, 6),
    Tile(64, 16, 128, 4, 8),
    Tile(64, 32, 256, 4, 4),
    Tile(64, 64, 64, 4, 6),
    Tile(64, 64, 128, 4, 7),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 128, 128, 4, 4),
    Tile(64, 256, 64, 8, 5),
    Tile(128, 64, 128, 8, 4),
    Tile(128, 128, 64, 4, 3),
    Tile(128, 128, 64, 8, 3),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 256, 64, 8, 3),
    Tile(256, 128, 64, 8, 4),
)


def among(candidates: Sequence[Tile], problem: Problem) -> Tile:
    return fitted(min(candidates, key=lambda tile: loads(tile, problem)), problem)


def where_plausible(tile: Tile, problem: Problem) -> Tile:
    usual = choose_tile(problem)
    return fitted(tile, problem) if loads(tile, problem) <= 2 * loads(usual, problem) else usual


RULES: dict[str, Rule] = {
    "built in": choose_tile,
    "ties to the larger": partial(among, TILES[::-1]),
    "three stages": partial(
        among, [x._replace(num_stages=3) if x.block_n >= 128 else x for x in TILES]
    ),
    "more shapes": partial(among, sorted(TILES + MORE_TILES, key=lambda x: x.block_m * x.block_n)),
}
SWEEP: dict[str, Rule] = {str(x): partial(where_plausible, x) for x in TILES + MORE_TILES}


@contextmanager
def using(rule: Rule) -> Iterator[list[Tile]]:
    """Yields the tiles that the rule chooses inside the block."""
    chosen: list[Tile] = []

    def choose(problem: Problem) -> Tile:
        chosen.append(rule(problem))
        return chosen[-1]

    with mock.patch.object(tiles, "choose_tile", choose):
        yield chosen


def compile_ahead(name: str) -> None:
    """Fills Triton's cache on disk with a rule's kernels."""
    with using((RULES | SWEEP)[name]), compiling_only():
        for benchmark in BENCHMARKS:
            launch_uninitialised(
                benchmark if name in RULES else replace(benchmark, differentiable=())
            )


def compare(
    call: Callable[[Callable[..., object]], object],
    benchmark: Benchmark,
    rules: dict[str, Rule],
    time: Callable[[Callable[[], object]], float],
) -> dict[str, float]:
    """Each rule's time over the peer's. Rules that choose the same tiles are timed once."""
    ours = partial(call, partial(benchmark.run, backend="triton"))
    expected, peer = ours(), time(partial(call, benchmark.eager))
    times: dict[str, float] = {}
    ratios = {}
    for name, rule in rules.items():
        with using(rule) as chosen:
            assert_same_bits(ours(), expected, label=f"{benchmark.name} under {name}")
            choice = "+".join("x".join(map(str, tile)) for tile in chosen)
            if choice not in times:
                times[choice] = time(ours) / peer
        ratios[name] = times[choice]
    ranking = ", ".join(f"{x} {times[x]:.2f}" for x in sorted(times, key=times.__getitem__))
    print(f"{benchmark.name}: peer {peer:.1f} us, built in {ratios['built in']:.2f}; {ranking}")
    return ratios


def tune(benchmarks: Sequence[Benchmark], device: torch.device, rounds: int) -> None:
    clock, scores = Clock(device), defaultdict(list)

    def time(call: Callable[[], object]) -> float:
        call()
        if not clock.on_gpu:
            return clock.wall_time(call, rounds)
        return statistics.median(clock.gpu_time(call, _HOST_MICROSECONDS) for _ in range(rounds))

    for benchmark in benchmarks:
        workload, kind = Workload(benchmark, device), benchmark.name.split()[0]
        ratios = compare(workload.forward, benchmark, RULES | SWEEP, time)
        scores[f"{kind} forward, the best tile of each"].append(min(ratios.values()))
        for name in RULES:
            scores[f"{kind} forward, {name}"].append(ratios[name])
        if benchmark.backward:
            for name, ratio in compare(workload.both, benchmark, RULES, time).items():
                scores[f"{kind} with backward, {name}"].append(ratio)
    for name, values in scores.items():
        print(f"{name}: mean {statistics.geometric_mean(values):.3f}, worst {max(values):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(12, mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_ahead, RULES | SWEEP))
    tune(BENCHMARKS, torch.device("cuda", 0), arguments.rounds)
