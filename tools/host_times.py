"""Times small calls by the clock, in turns with eager PyTorch's `silu(gate) * up`.

Wall times follow the host, so each is also given as a multiple of that one. It needs a GPU, and
`samebits check --qualify` for the columns under `strict`.
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from tables import Table, add_output_option

from samebits.adaln import adaln
from samebits.core import strict
from samebits.core.bench.clock import Clock
from samebits.linattn import gdn
from samebits.linattn.samples import cache_for, sample
from samebits.logprob import project, selected_logprob
from samebits.swiglu import swiglu

ROUNDS, REPEATS = 21, 256
EAGER = "eager `silu(gate) * up`, 8 rows of 12288"


def calls(device: torch.device) -> dict[str, Callable[[], object]]:
    randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
    gate, up, out = randn(8, 12288), randn(8, 12288), randn(8, 12288)
    logits, targets = randn(8, 151936), torch.randint(151936, (8,), device=device)
    x, modulation = randn(1, 8, 3072), randn(1, 3 * 3072)
    hidden, weight = randn(8, 512), randn(1024, 512)
    token = sample("gdn", (1, 1), heads=(32, 32), dims=(128, 128), fused=True)
    token = {name: x.to(device) if torch.is_tensor(x) else x for name, x in token.items()}
    cache = cache_for("gdn", 1, token)
    return {
        EAGER: lambda: torch.nn.functional.silu(gate) * up,
        "`swiglu`, the same": lambda: swiglu(gate, up),
        "`swiglu` with `out=`": lambda: swiglu(gate, up, out=out),
        "`selected_logprob`, 8 rows of 151936": lambda: selected_logprob(logits, targets),
        "`adaln`, 8 rows of 3072": lambda: adaln(x, modulation),
        "`project`, 8 rows of 512 to 1024": lambda: project(hidden, weight),
        "cached `gdn`, one token of 32 heads": lambda: gdn(**token, cache=cache),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_output_option(parser)
    table = Table("small calls", parser.parse_args().output)
    device = torch.device("cuda", 0)
    clock, timed = Clock(device), calls(device)
    samples: dict[tuple[str, bool], list[float]] = {}
    for _ in range(ROUNDS):
        for is_strict in (False, True):
            with strict() if is_strict else nullcontext():
                for name, call in timed.items():
                    call()  # a strict block reads the record at its first call
                    samples.setdefault((name, is_strict), []).append(clock.wall_time(call, REPEATS))
    times = {key: statistics.median(values) for key, values in samples.items()}
    for name in timed:
        row = {"Call": name, "Wall µs": times[name, False]}
        row["Of eager"] = times[name, False] / times[EAGER, False]
        row["Of eager, under `strict`"] = times[name, True] / times[EAGER, True]
        table.add(row)


if __name__ == "__main__":
    main()
