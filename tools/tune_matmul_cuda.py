"""Checks and times every tile of matmul's CUDA kernel on this GPU, beside cuBLAS.

It writes each result to a JSON file, and ends with a table of the rule's choices. A tile is named
rows x columns / CTAs in a cluster. The work runs in a child process, which is replaced if it hangs
or faults.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from samebits.core.bench.clock import Clock
from samebits.matmul import benchmarks, cuda, cuda_tiles, linear
from samebits.matmul.calls import Grads, Linear, LinearGrad, Product
from samebits.matmul.cuda_tiles import Layout, Problem, Tile, choose_tile

Result = dict[str, Any]

DEVICE = torch.device("cuda", 0)
LAYOUTS: dict[str, Layout] = {"forward": "k,k", "grad_x": "k,mn", "grad_weight": "mn,mn"}
# N x K: from Qwen2.5-7B, Qwen3-14B, Llama-3.2-1B and gpt-oss, and a router.
OTHER_WEIGHTS = ((3584, 18944), (7168, 5120), (16384, 2048), (2880, 4096), (128, 2048))
OTHER_ROWS = (7, 33, 65, 129, 300, 700, 1300, 2048)  # most fill only part of their last tile
PLAUSIBLE = 1.5  # a tile isn't timed if the rule expects it to be this many times slower
HOST_MICROSECONDS = 60
START_SECONDS, JOB_SECONDS = 12, 4


class Case(NamedTuple):
    step: str  # a key of LAYOUTS
    m: int
    n: int
    k: int
    experts: int = 0
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"{self.step} {self.m}x{self.n}x{self.k}" + (" grouped" if self.experts else "")


def label(tile: Tile) -> str:
    return "{}x{}/{}".format(*tile)


def calls(case: Case) -> tuple[Callable[[], None], Callable[[], Tensor], Tensor]:
    """Ours, which writes the tensor that comes last, and the peer."""
    step, m, n, k, experts, dtype = case
    x, upstream, weight = (
        torch.randn(shape, dtype=dtype, device=DEVICE)
        for shape in ((m, k), (m, n), (experts, n, k) if experts else (n, k))
    )
    weight *= k**-0.5
    offsets = routed(m, experts) if experts else None
    a, b = {
        "forward": (x, weight.mT),
        "grad_x": (upstream, weight),
        "grad_weight": (upstream.T, x),
    }[step]
    peer = partial(torch.mm, a, b)
    if offsets is not None:
        peer = partial(torch._grouped_mm, a, b, offsets[1:].clone())
    out = torch.empty_like({"forward": upstream, "grad_x": x, "grad_weight": weight}[step])
    if step == "forward":
        call = Linear(x, weight, None, offsets, dtype)
        return partial(cuda.linear, call, Product(out)), peer, out
    grads = Grads(out, None, None) if step == "grad_x" else Grads(None, out, None)
    backward = LinearGrad(upstream, weight, x, offsets, step == "grad_x", False)
    return partial(cuda.linear_backward, backward, grads), peer, out


@cache
def routed(rows: int, experts: int) -> Tensor:
    """The offsets after a random router."""
    each = min(benchmarks.EXPERTS_PER_TOKEN, experts // 2)
    scores = torch.rand(rows // each, experts, generator=torch.Generator().manual_seed(rows))
    counts = scores.topk(each).indices.flatten().bincount(minlength=experts)
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int().to(DEVICE)


def run_with(tile: Tile, ours: Callable[[], None]) -> None:
    cuda_tiles.choose_tile = lambda *_: tile  # type: ignore[assignment]  # mock.patch is too slow
    ours()


@cache
def baseline(case: Case) -> tuple[Callable[[], None], Tensor, Tensor, float]:
    """Our call, its output, the strided kernel's output, and how far that is from cuBLAS's."""
    ours, peer, out = calls(case)
    with mock.patch.object(cuda, "_tma_operand", return_value=None):
        ours()
    error = 0.0 if case.experts else float((out - peer()).abs().max() / out.abs().max())
    return ours, out, out.clone(), error


def differences(tile: Tile, ours: Callable[[], None], out: Tensor, expected: Tensor) -> int:
    out.fill_(torch.nan)
    run_with(tile, ours)
    return int((out.view(torch.int16) != expected.view(torch.int16)).count_nonzero())


def check(step: str, tile: Tile) -> Result:
    """Compares a tile with the strided kernel, at sizes that are no multiple of any tile."""
    errors = []
    for dtype, experts in product((torch.bfloat16, torch.float16), (0, 5)):
        ours, out, expected, error = baseline(Case(step, 1302, 1320, 1064, experts, dtype))
        if not error < 2**-6:
            errors.append(f"the strided kernel is off by {error:.2g} in {dtype}")
        if count := differences(tile, ours, out, expected):
            errors.append(f"{count} elements differ in {dtype} with {experts} experts")
    return {"errors": errors}


def candidates(problem: Problem, layout: Layout) -> Iterator[Tile]:
    limit = PLAUSIBLE * cuda_tiles.cycles(problem, choose_tile(problem, layout))
    return (x for x in cuda_tiles.tiles(layout) if cuda_tiles.cycles(problem, x) <= limit)


@cache
def clock() -> Clock:
    return Clock(DEVICE)


def measure(case: Case, rounds: int, broken: set[str]) -> Result:
    """Microseconds from a cold L2. The order is random, as a call's time follows the one before."""
    ours, peer, out = calls(case)
    with mock.patch.object(cuda_tiles, "choose_tile", side_effect=choose_tile) as rule:
        ours()
    problem, layout = rule.call_args.args
    expected = out.clone()
    tiles = {label(x): x for x in candidates(problem, layout)}
    tiles = {name: x for name, x in tiles.items() if f"{case.step} {name}" not in broken}
    changed = [name for name, x in tiles.items() if differences(x, ours, out, expected)]
    contenders = {"peer": peer} | {name: partial(run_with, x, ours) for name, x in tiles.items()}
    peer()
    samples = defaultdict(list)
    for _ in range(rounds):
        for name, call in random.sample([*contenders.items()], len(contenders)):
            samples[name].append(clock().gpu_time(call, HOST_MICROSECONDS))
    times = {name: round(statistics.median(values), 2) for name, values in samples.items()}
    return {
        "errors": [f"{name} changes bits" for name in changed],
        "problem": problem._asdict(),
        "peer": times.pop("peer"),
        "rule": label(choose_tile(problem, layout)),
        "times": times,
        "estimated_cycles": {
            name: round(cuda_tiles.cycles(problem, tiles[name])) for name in times
        },
    }


def wall_times() -> Result:
    """Of a public call on 16 rows, whose kernel is shorter than its launch."""
    cuda_tiles.choose_tile = choose_tile
    x, weight = (torch.randn(n, 512, dtype=torch.bfloat16, device=DEVICE) for n in (16, 1024))
    functions: dict[str, Callable[..., Tensor]] = {
        "ours": linear,
        "F.linear": torch.nn.functional.linear,
    }
    return {
        "wall": {
            name: round(min(clock().wall_time(partial(f, x, weight), 500) for _ in range(3)), 2)
            for name, f in functions.items()
        }
    }


def cases() -> Iterator[Case]:
    """The benchmarks' forward calls come first, in case time runs out."""
    dense = [(m, *weight, 0) for weight in benchmarks.WEIGHTS for m in benchmarks.ROWS]
    grouped = [
        (tokens * benchmarks.EXPERTS_PER_TOKEN, *weight, benchmarks.EXPERTS)
        for weight in benchmarks.EXPERT_WEIGHTS
        for tokens in benchmarks.TOKENS
    ]
    yield from (Case("forward", *sizes) for sizes in dense + grouped)
    for sizes in dense + grouped:
        if sizes[0] >= benchmarks.FEWEST_TRAINING_ROWS:
            yield from (Case(step, *sizes) for step in ("grad_x", "grad_weight"))
        elif sizes[3]:  # as a forward call on experts that are stored the other way round
            yield Case("grad_x", *sizes)
    yield from (Case("forward", m, *weight) for weight in OTHER_WEIGHTS for m in OTHER_ROWS)


def serve(jobs: list[Callable[[], Result]], parent: Connection) -> None:
    for job in jobs:
        try:
            parent.send(job())
        except Exception as error:  # a fault ruins the context, so the parent starts another child
            parent.send({"errors": [repr(error)[:300]], "fatal": True})
            return


def supervise(jobs: dict[str, Callable[[], Result]], broken: set[str], seconds: float) -> Result:
    """Runs the jobs until the time is up. The parent never starts CUDA, so that it can fork."""
    results: Result = {}
    deadline, context = time.monotonic() + seconds, multiprocessing.get_context("fork")
    while (left := [name for name in jobs if name not in results]) and time.monotonic() < deadline:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=serve, args=([jobs[name] for name in left], sender))
        child.start()
        for name in left:
            patience = START_SECONDS if name == left[0] else JOB_SECONDS
            if receiver.poll(max(0, min(patience, deadline - time.monotonic()))):
                results[name] = receiver.recv()
            elif time.monotonic() < deadline:
                results[name] = {"errors": ["no answer"], "fatal": True}
            else:
                break
            if results[name].get("fatal"):
                broken.add(name)
                break
        child.kill()
        child.join(JOB_SECONDS)
    return results


def summarise(results: Result) -> None:
    ratios = defaultdict(list)
    print(f"{'':36} {'peer, us':>8}  {'the rule':18} the best")
    for name, result in results.items():
        if "wall" in result:
            print(f"{name}, us: {result['wall']}")
        if result.get("rule") not in result.get("times", ()):
            continue
        times, peer = result["times"], result["peer"]
        pair = result["rule"], min(times, key=times.get)
        print(f"{name:36} {peer:8.1f}", *(f" {times[x] / peer:.2f} {x:12}" for x in pair))
        kind = name.split()[0] + (" grouped" if name.endswith("grouped") else "")
        if kind == "forward" and (result["problem"]["n"], result["problem"]["k"]) in OTHER_WEIGHTS:
            kind = "forward, other widths"
        ratios[kind].append([times[x] / peer for x in pair])
    for kind, pairs in ratios.items():
        rule, best = (
            f"mean {statistics.geometric_mean(x):.3f}, worst {max(x):.2f}"
            for x in zip(*pairs, strict=True)
        )
        print(f"{kind}: the rule {rule}; the best tiles {best}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="where to write the results")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=32, help="when to stop, after the imports")
    arguments = parser.parse_args()

    broken: set[str] = set()  # the jobs that hung or faulted, whose tiles aren't timed
    jobs: dict[str, Callable[[], Result]] = {
        f"{step} {label(tile)}": partial(check, step, tile)
        for step, layout in LAYOUTS.items()
        for tile in cuda_tiles.tiles(layout)
    }
    jobs["wall time on 16 rows"] = wall_times
    jobs |= {str(case): partial(measure, case, arguments.rounds, broken) for case in cases()}
    results = supervise(jobs, broken, arguments.seconds)
    arguments.json.write_text(json.dumps(results, indent=1))
    failed = [name for name, result in results.items() if result.get("errors")]
    for name in failed[:20]:
        print(f"{name}: {results[name]['errors'][0]}")
    summarise(results)
    print(f"{len(results)} of {len(jobs)} checks and timings ran, and {len(failed)} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
