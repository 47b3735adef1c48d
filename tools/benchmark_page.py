"""Rewrites the tables of docs/benchmarks.md, and its chart.

It reads the `--output` of `samebits bench` and of the timing tools, all from one card.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmark_chart import Ratios, draw_chart
from tables import Row, markdown

from samebits.core.bench.run import LIMIT

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- Below this line, tools/benchmark_page.py writes the page. -->"
DIRECTIONS = ("forward", "with backward")
NAMES = {LIMIT: "Limit", "cuda": "CUDA", "triton": "Triton"}
CAUSES = {"not installed": "wasn't installed", "differs from eager": "differed from eager PyTorch"}
HOST_BOUND_BELOW = 12  # microseconds of limit
MIB = 2**20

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
    return " / ".join(f"{timing['peak_bytes'] / MIB:,.0f}" for timing in timings.values())


def memory_differs(benchmark: Benchmark) -> bool:
    """Whether any two contenders' peaks are over 16 MiB apart."""
    contenders = [timings for name, timings in timed(benchmark).items() if name != LIMIT]
    peaks = ([t[way]["peak_bytes"] for t in contenders if way in t] for way in DIRECTIONS)
    return any(max(each) - min(each) > 16 * MIB for each in peaks if each)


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
        yield from (f"### {operator}", "")
        yield from table("GPU µs", own, times("gpu_us"), limit=True)
        yield from table("Wall µs", [b for b in own if is_host_bound(b)], times("wall_us"), False)
        yield from table("Peak MiB", [b for b in own if memory_differs(b)], peak, limit=False)
        yield from problems(own)


def ratios_to_best_peer(benchmarks: list[Benchmark]) -> Ratios:
    ratios: Ratios = {}
    for benchmark in (benchmark for benchmark in benchmarks if not is_host_bound(benchmark)):
        for way in DIRECTIONS:
            times = {name: t[way]["gpu_us"] for name, t in timed(benchmark).items() if way in t}
            peers = [time for name, time in times.items() if name not in NAMES]
            if peers and "cuda" in times:
                own = ratios.setdefault(benchmark["operator"], {})
                own.setdefault(way, []).append(times["cuda"] / min(peers))
    return ratios


def with_table(page: str, name: str, rows: list[Row]) -> str:
    """Replaces the table under the comment that names it."""
    mark = f"<!-- table: {name} -->\n"
    before, found, after = page.partition(mark)
    if not found:
        raise SystemExit(f"the page has no line {mark}")
    return "\n".join([before + mark, *markdown(rows), re.sub(r"\A\n(\|.*\n)+", "", after)])


def main(reports: list[Path], docs: Path = DOCS) -> None:
    documents = [json.loads(path.read_text()) for path in reports]
    environment = documents[0]["environment"]
    runs = [each for each in documents if "benchmarks" in each]
    if not all(run["passed"] for run in runs) or any(
        each["environment"] != environment for each in documents
    ):
        raise SystemExit("reports must have passed, on one device with the same versions")
    latest = {(b["operator"], b["case"]): b for run in runs for b in run["benchmarks"]}
    benchmarks = list(latest.values())
    if not benchmarks or timed(benchmarks[0])[LIMIT]["forward"]["gpu_us"] is None:
        raise SystemExit("reports must include one of `samebits bench`, from a GPU")
    tables = {each["table"]: each["rows"] for each in documents if "table" in each}
    title = "{device}, torch {torch}, Triton {triton}".format(**environment)
    page = docs / "benchmarks.md"
    prose = page.read_text("utf-8").partition(MARK)[0]
    for name, rows in tables.items():
        prose = with_table(prose, name, rows)
    draw_chart(tables, ratios_to_best_peer(benchmarks), title, docs / "benchmarks.svg")
    page.write_text("\n".join([prose + MARK, "", *sections(benchmarks)]), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, help="from one card; a later case wins")
    main(parser.parse_args().reports)
