"""Time the backends beside PyTorch, the installed peers and the memory limit."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from samebits.core.availability import why_unavailable
from samebits.core.bench.contenders import peers_of, problem_of
from samebits.core.bench.run import Entry, Timing, run_benchmark
from samebits.core.cli import common
from samebits.core.files import write_atomically
from samebits.core.suite import Benchmark, Suite

_COLUMNS = ("GPU us", "wall us", "peak MiB", "of limit")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--case", action="append", default=[], help="only cases whose name holds this; repeatable"
    )
    parser.add_argument("--rounds", type=_positive, default=15, help="samples for each median")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--no-peers", action="store_true", help="time samebits and the limit only")
    peers.add_argument(
        "--peer", action="append", default=[], help="only this peer, such as eager; repeatable"
    )
    parser.add_argument(
        "--output", type=_writable, metavar="FILE", help="write the JSON here after every case"
    )


def run(suites: list[Suite], arguments: Namespace) -> int:
    device = arguments.device or common.default_device()
    work = [
        (suite, benchmark)
        for suite in suites
        for benchmark in suite.benchmarks
        if benchmark.small or device.type == "cuda"
        if not arguments.case or any(text in benchmark.name for text in arguments.case)
    ]
    if not work:
        common.progress(f"no benchmark matches on {device}")
    known = sorted({name for _, benchmark in work for name in peers_of(benchmark, device)})
    if work and (unknown := [name for name in arguments.peer if name not in known]):
        raise ArgumentTypeError(
            f"argument --peer: these cases have no {unknown[0]!r} on {device}, "
            f"but {', '.join(known) or 'none at all'}"
        )
    if not arguments.json:
        common.print_environment(device)
    report: dict[str, Any] = {
        "environment": common.environment(device),
        "passed": bool(work),
        "complete": False,
        "benchmarks": [],
    }
    for number, (suite, benchmark) in enumerate(work, 1):
        title = f"{suite.operator.name}: {benchmark.name}"
        common.progress(f"[{number}/{len(work)}] {title}")
        entries = _entries(suite, benchmark, device, arguments)
        report["passed"] &= not any(entry.ours and entry.problem for entry in entries)
        report["complete"] = number == len(work)
        names = {"operator": suite.operator.name, "case": benchmark.name}
        report["benchmarks"].append(names | {"entries": [*map(asdict, entries)]})
        if arguments.output:
            write_atomically(arguments.output, common.as_json(report) + "\n")
        if not arguments.json:
            _print_entries(title, entries)
    if arguments.json:
        common.print_json(report)
    return int(not report["passed"])


def _entries(
    suite: Suite, benchmark: Benchmark, device: torch.device, arguments: Namespace
) -> list[Entry]:
    kernels = [
        backend
        for backend in ("cuda", "triton")
        if device.type == "cuda" and not why_unavailable(suite.operator.package, backend, device)
    ]
    backends = arguments.backend or kernels or ["reference"]
    peers = {} if arguments.no_peers else peers_of(benchmark, device)
    peers = {name: peer for name, peer in peers.items() if name in (arguments.peer or peers)}
    try:
        return run_benchmark(suite, benchmark, device, backends, peers, arguments.rounds)
    except torch.OutOfMemoryError as error:  # the smaller cases may still fit this card
        return [Entry(backend, True, problem_of(error)) for backend in backends]


def _print_entries(title: str, entries: list[Entry]) -> None:
    directions = list(entries[0].timings) or ["forward"]
    header = [title, *(cell for name in directions for cell in (f"{name}:", *_COLUMNS))]
    rows = []
    for entry in entries:
        if entry.timings:
            cells = (cell for name in directions for cell in _cells(entry.timings.get(name)))
            rows.append([entry.contender, *cells])
        if entry.problem:
            rows.append([entry.contender, entry.problem.splitlines()[0][:160]])
    common.print_table(header, rows)
    print(flush=True)


def _cells(timing: Timing | None) -> list[str]:
    if timing is None:
        return ["", *["-"] * len(_COLUMNS)]
    gpu = "-" if timing.gpu_us is None else f"{timing.gpu_us:.1f}"
    peak = "-" if timing.peak_bytes is None else f"{timing.peak_bytes / 2**20:.1f}"
    return ["", gpu, f"{timing.wall_us:.1f}", peak, f"{timing.share_of_limit:.0%}"]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _writable(text: str) -> Path:
    """Checked now, so that no measurement is lost to it."""
    path = Path(text).resolve()
    if path.exists() and not path.is_file():
        raise ArgumentTypeError(f"{text!r} must be a regular file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ArgumentTypeError(f"{text!r} must be in a folder that exists and is writable")
    return path
