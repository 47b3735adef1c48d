"""Runs seeded random trials of the kernels from several threads, each on a stream of its own.

It fails if a bit differs or if GPU memory grows. A failure names the options that repeat it.
"""

import argparse
import gc
import math
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import takewhile

import torch
from soak_trials import TRIALS, Draw

from samebits.core.availability import why_unavailable
from samebits.core.suite import installed_suites

Trial = tuple[str, str, int]  # operator, backend, seed


def run(trials: list[Trial], device: torch.device, deadline: float) -> dict[Trial, str]:
    """Each trial that started in time, with its failure or nothing."""
    outcomes = {}
    with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext():
        for trial in takewhile(lambda _: time.monotonic() < deadline, trials):
            operator, backend, seed = trial
            try:
                TRIALS[operator](Draw(seed, backend, device))
                outcomes[trial] = ""
            except Exception as error:  # the other trials still run
                options = f"{operator} --backend {backend} --seed {seed} --trials 1"
                outcomes[trial] = f"{options}: {type(error).__name__}: {error}"
    return outcomes


def held_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    gc.collect()
    torch.cuda.synchronize(device)
    torch._C._cuda_clearCublasWorkspaces()  # torch keeps one for each stream that has used cuBLAS
    return torch.cuda.memory_allocated(device)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help="default: all")
    parser.add_argument("--backend", action="append", choices=("cuda", "triton"))
    parser.add_argument("--trials", type=int, default=250, help="for each operator and backend")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no trial after this")
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    options = parser.parse_args(arguments)
    trials = []
    for suite in installed_suites(options.operators):
        for backend in options.backend or ("cuda", "triton"):
            if why := why_unavailable(suite.operator.package, backend, options.device):
                parser.error(f"{suite.operator.name} can't run on {backend}: {why}")
            seeds = range(options.seed, options.seed + options.trials)
            trials += [(suite.operator.name, backend, seed) for seed in seeds]
    trials.sort(key=lambda trial: trial[2])  # so that the operators run side by side

    start, before = time.monotonic(), held_bytes(options.device)
    shares = [trials[thread :: options.threads] for thread in range(options.threads)]
    with ThreadPoolExecutor(options.threads) as pool:
        run_share = partial(run, device=options.device, deadline=start + options.seconds)
        outcomes = dict(item for share in pool.map(run_share, shares) for item in share.items())
    growth = held_bytes(options.device) - before
    failures = [failure for failure in outcomes.values() if failure]
    print(*failures, sep="\n")
    counts = ", ".join(f"{n} of {name}" for name, n in Counter(t[0] for t in outcomes).items())
    print(f"{len(outcomes)} trials ({counts}) in {time.monotonic() - start:.0f} s")
    print(f"{len(failures)} failed; memory grew by {growth} bytes")
    return int(bool(failures) or growth > 0 or not outcomes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
