"""The tables that the timing tools print, and save for benchmark_page.py."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from samebits.core.cli.common import default_device, environment

Row = dict[str, Any]  # by column: text, a number, or a list of numbers


def add_output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, help="write JSON here, for benchmark_page.py")


class Table:
    """Prints each row as it comes, so that an interrupted run keeps what it measured."""

    def __init__(self, name: str, output: Path | None, device: torch.device | None = None) -> None:
        self.name, self.output, self.device = name, output, device
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        self.rows.append(row)
        lines = markdown(self.rows)
        print(*(lines if len(self.rows) == 1 else lines[-1:]), sep="\n", flush=True)
        if self.output:
            where = environment(self.device or default_device())
            document = {"environment": where, "table": self.name, "rows": self.rows}
            self.output.write_text(json.dumps(document, indent=2))


def markdown(rows: list[Row]) -> list[str]:
    """The first row says what the columns are, and which of them hold words."""
    is_words = {name: isinstance(x, str) and x[:1].isalpha() for name, x in rows[0].items()}
    return [
        f"| {' | '.join(is_words)} |",
        f"|{'|'.join('---' if words else '--:' for words in is_words.values())}|",
        *(f"| {' | '.join(cell(row.get(name, '')) for name in is_words)} |" for row in rows),
    ]


def cell(value: Any) -> str:
    """Three digits, and all that stand before the point."""
    if isinstance(value, list):
        return " / ".join(map(cell, value))
    if isinstance(value, str):
        return value
    decimals = 0 if isinstance(value, int) or value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f}"
