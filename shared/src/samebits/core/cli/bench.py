"""Time the backends beside PyTorch, the installed peers and the memory limit."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict

from samebits.core.availability import why_unavailable
from samebits.core.bench.run import Entry, Timing, run_benchmark
from samebits.core.cli import common
from samebits.core.suite import Suite

_COLUMNS = ("GPU us", "wall us", "peak MiB", "of limit")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--case", action="append", default=[], help="only cases whose name holds this; repeatable"
    )
    parser.add_argument("--rounds", type=_positive, default=15, help="samples for each median")
    parser.add_argument("--no-peers", action="store_true", help="time samebits and the limit only")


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
    if not arguments.json:
        common.print_environment(device)
    results, passed = [], bool(work)
    for number, (suite, benchmark) in enumerate(work, 1):
        title = f"{suite.operator.name}: {benchmark.name}"
        common.progress(f"[{number}/{len(work)}] {title}")
        kernels = [
            backend
            for backend in ("cuda", "triton")
            if device.type == "cuda"
            and not why_unavailable(suite.operator.package, backend, device)
        ]
        entries = run_benchmark(
            suite,
            benchmark,
            device,
            arguments.backend or kernels or ["reference"],
            rounds=arguments.rounds,
            with_peers=not arguments.no_peers,
        )
        passed = passed and not any(entry.ours and entry.problem for entry in entries)
        entries_json = [asdict(entry) for entry in entries]
        results.append(
            {"operator": suite.operator.name, "case": benchmark.name, "entries": entries_json}
        )
        if not arguments.json:
            _print_entries(title, entries)
    if arguments.json:
        environment = common.environment(device)
        common.print_json({"environment": environment, "passed": passed, "benchmarks": results})
    return int(not passed)


def _print_entries(title: str, entries: list[Entry]) -> None:
    directions = list(entries[0].timings)
    header = [title, *(cell for name in directions for cell in (f"{name}:", *_COLUMNS))]
    rows = [
        [entry.contender, entry.problem.splitlines()[0][:160]]
        if entry.problem
        else [entry.contender, *(c for name in directions for c in _cells(entry.timings.get(name)))]
        for entry in entries
    ]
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
