"""Rewrites the tables of docs/benchmarks.md, and its chart, from `samebits bench --output`."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from samebits.core.bench.run import LIMIT

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- Below this line, tools/benchmark_page.py writes the page. -->"
DIRECTIONS = ("forward", "with backward")
NAMES = {LIMIT: "Limit", "cuda": "CUDA", "triton": "Triton"}
CAUSES = {"not installed": "wasn't installed", "differs from eager": "differed from eager PyTorch"}
HOST_BOUND_BELOW = 12  # microseconds of limit
# Only the smallest is filled, so that equal times hide nothing.
STYLES: dict[str, dict[str, Any]] = {
    "CUDA": {"marker": "o", "s": 16, "color": "#1f5fa8"},
    "Triton": {"marker": "s", "s": 50, "facecolors": "none", "edgecolors": "#d08a10"},
    "best peer": {"marker": "x", "s": 40, "color": "#c0392b", "linewidths": 0.9},
}

Benchmark = dict[str, Any]


def timed(benchmark: Benchmark) -> dict[str, dict[str, Any]]:
    return {e["contender"]: e["timings"] for e in benchmark["entries"] if e["timings"]}


def is_host_bound(benchmark: Benchmark) -> bool:
    return bool(timed(benchmark)[LIMIT]["forward"]["gpu_us"] < HOST_BOUND_BELOW)


def number(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def table(
    title: str, benchmarks: list[Benchmark], cell: Callable[[dict[str, Any]], str], limit: bool
) -> Iterator[str]:
    names = dict.fromkeys(name for b in benchmarks for name in timed(b) if limit or name != LIMIT)
    if not benchmarks:
        return
    yield f"| {title} | " + " | ".join(NAMES.get(name, name) for name in names) + " |"
    yield "|---" + "|--:" * len(names) + "|"
    for benchmark in benchmarks:
        timings = timed(benchmark)
        cells = [cell(timings[name]) if name in timings else "" for name in names]
        yield f"| {benchmark['case']} | " + " | ".join(cells) + " |"
    yield ""


def times(key: str) -> Callable[[dict[str, Any]], str]:
    return lambda timings: " / ".join(number(timing[key]) for timing in timings.values())


def peak(timings: dict[str, Any]) -> str:
    return " / ".join(f"{timing['peak_bytes'] / 2**20:,.0f}" for timing in timings.values())


def problems(benchmarks: list[Benchmark]) -> Iterator[str]:
    """Why cells are empty. An error's own text is left out, since it may hold local paths."""
    found: dict[str, None] = {}
    for entry in (entry for benchmark in benchmarks for entry in benchmark["entries"]):
        if problem := entry["problem"]:
            what = entry["contender"] + ("'s backward" if entry["timings"] else "")
            why = next((why for text, why in CAUSES.items() if text in problem), "raised an error")
            found[f"{what} {why}"] = None
    if found:
        yield from (f"Not timed: {'; '.join(found)}.", "")


def sections(benchmarks: list[Benchmark]) -> Iterator[str]:
    for operator in dict.fromkeys(benchmark["operator"] for benchmark in benchmarks):
        own = [benchmark for benchmark in benchmarks if benchmark["operator"] == operator]
        yield from (f"## {operator}", "")
        yield from table("GPU µs", own, times("gpu_us"), limit=True)
        yield from table("Wall µs", [b for b in own if is_host_bound(b)], times("wall_us"), False)
        yield from table("Peak MiB", [b for b in own if not is_host_bound(b)], peak, limit=False)
        yield from problems(own)


def draw_chart(benchmarks: list[Benchmark], title: str, path: Path) -> None:
    shown = [benchmark for benchmark in benchmarks if not is_host_bound(benchmark)]
    plt.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "samebits"})
    size = (9, 1.2 + 0.2 * len(shown))
    figure, axes = plt.subplots(1, 2, sharex=True, sharey=True, figsize=size, layout="constrained")
    for axis, direction in zip(axes, DIRECTIONS, strict=True):
        points: dict[str, list[tuple[float, int]]] = {label: [] for label in STYLES}
        for row, benchmark in enumerate(shown):
            found = {n: t[direction] for n, t in timed(benchmark).items() if direction in t}
            ratios = {NAMES.get(n, n): 1 / t["share_of_limit"] for n, t in found.items()}
            if peers := [ratio for name, ratio in ratios.items() if name not in NAMES.values()]:
                ratios["best peer"] = min(peers)
            for label in STYLES.keys() & ratios.keys():
                points[label].append((ratios[label], row))
        for label, style in STYLES.items():
            across, down = ([point[at] for point in points[label]] for at in (0, 1))
            axis.scatter(across, down, label=label, **style)
        axis.axvline(1, color="black", linewidth=0.8)
        axis.set(title=direction, xscale="log", xlabel="GPU time over the memory limit")
        axis.set_xticks((1, 2, 5, 10, 20, 50), ("1", "2", "5", "10", "20", "50"))
        axis.grid(color="#e6e6e6")
        axis.set_axisbelow(True)
    axes[0].set_yticks(range(len(shown)), [f"{b['operator']}: {b['case']}" for b in shown])
    axes[0].set_ylim(len(shown) - 0.5, -0.5)
    axes[1].legend(loc="upper right")
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(reports: list[Path], docs: Path = DOCS) -> None:
    documents = [json.loads(path.read_text()) for path in reports]
    environment = documents[0]["environment"]
    if any(not each["passed"] or each["environment"] != environment for each in documents):
        raise SystemExit("reports must have passed, on one device with the same versions")
    latest = {(b["operator"], b["case"]): b for each in documents for b in each["benchmarks"]}
    benchmarks = list(latest.values())
    if timed(benchmarks[0])[LIMIT]["forward"]["gpu_us"] is None:
        raise SystemExit(f"reports must come from a GPU, got {environment['device']}")
    title = "{device}, torch {torch}, Triton {triton}".format(**environment)
    draw_chart(benchmarks, title, docs / "benchmarks.svg")
    page = docs / "benchmarks.md"
    prose = page.read_text("utf-8").partition(MARK)[0]
    chart = "![GPU time over the memory limit, for each large case](benchmarks.svg)"
    lines = [prose + MARK, "", f"Measured on: {title}.", "", chart, "", *sections(benchmarks)]
    page.write_text("\n".join(lines), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, help="from one card; a later case wins")
    main(parser.parse_args().reports)
