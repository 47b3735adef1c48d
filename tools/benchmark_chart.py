"""Draws docs/benchmarks.svg: samebits' time as a share of what it replaces."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from tables import Row

OURS, BACKWARD = "#1f5fa8", "#d08a10"
# A panel's table, its title, and the label of each column that it shows.
PANELS = {
    "models": (
        "transformers",
        {"Training, ms": "training", "A generated token, ms": "generation"},
    ),
    "vllm": ("vLLM", {"ms at batch 1 / 32 / 128": ["batch 1", "batch 32", "batch 128"]}),
    "diffusion": ("A diffusion block", {"Rollout, ms": "rollout", "With backward, ms": "training"}),
}
Ratios = dict[str, dict[str, list[float]]]  # by operator and direction, one for each case


def shares(rows: list[Row], columns: Any, run: str) -> Iterator[tuple[str, float]]:
    """A run's times over those of its model's first row, which is the framework as it comes."""
    for row in (row for row in rows if row["Run"] == run):
        first = next(other for other in rows if other["Model"] == row["Model"])
        for column, labels in columns.items():
            times, plain = row[column], first[column]
            if isinstance(times, list):
                for label, time, base in zip(labels, times, plain, strict=True):
                    yield f"{row['Model']}, {label}", time / base
            elif times != "failed":
                yield f"{row['Model']}, {labels}", times / plain


def draw_models(axis: Any, rows: list[Row], title: str, columns: Any) -> None:
    ours, invariant = (dict(shares(rows, columns, run)) for run in ("samebits", "invariant"))
    bars = axis.barh(list(ours), list(ours.values()), 0.6, color=OURS)
    axis.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    if invariant:
        axis.scatter(list(invariant.values()), list(invariant), marker="D", s=16, color="#555555")
        title += "\n◆ its own batch-invariant mode"
    axis.set(title=title, xlabel="time with ÷ without samebits")


def draw_operators(axis: Any, ratios: Ratios) -> None:
    for direction, color, shift in (("forward", OURS, -0.15), ("with backward", BACKWARD, 0.15)):
        points = [
            (ratio, row + shift)
            for row, each in enumerate(ratios.values())
            for ratio in each.get(direction, [])
        ]
        across, down = ([point[at] for point in points] for at in (0, 1))
        axis.scatter(across, down, s=18, color=color, alpha=0.7, linewidths=0, label=direction)
    axis.set(title="Operators: a dot for each large case", xscale="log")
    axis.set_xlabel("the CUDA backend's GPU time ÷ the fastest peer's")
    ticks = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)
    axis.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axis.set_yticks(range(len(ratios)), list(ratios))
    axis.grid(axis="y", color="#eeeeee")
    axis.legend(loc="upper left", framealpha=1)


def draw_chart(tables: dict[str, list[Row]], ratios: Ratios, title: str, path: Path) -> None:
    plt.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "samebits"})
    figure = plt.figure(figsize=(10, 6.6), layout="constrained")
    figure.suptitle(f"Left of the line, samebits is faster. {title}")
    grid = figure.add_gridspec(2, 1, height_ratios=(1, 1.15))
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    shown = [name for name in PANELS if name in tables]
    for at, name in enumerate(shown, 1):
        draw_models(top.add_subplot(1, len(shown), at), tables[name], *PANELS[name])
    draw_operators(bottom.add_subplot(), ratios)
    for axis in figure.axes:
        axis.axvline(1, color="black", linewidth=0.8)
        axis.invert_yaxis()
        axis.set_axisbelow(True)
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
