"""Pins the names that operators import from core, in tools/tests/core_api.txt.

Operators are released apart from core, so an older one must find all that it imports. Running this
adds the operators' present imports to the file, and removes nothing.
"""

import ast
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import get_origin

from public_api import describe

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tools/tests/core_api.txt"


def imported_names(root: Path = ROOT) -> set[str]:
    """As "samebits.core.op:Op"."""
    paths = root.glob("packages/*/src/**/*.py")
    return {
        name for path in paths for name in names_in(list(ast.walk(ast.parse(path.read_text()))))
    }


def names_in(nodes: list[ast.AST]) -> Iterator[str]:
    uses = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("samebits.core"):
            for alias in node.names:
                yield (name := f"{node.module}:{alias.name}")
                if inspect.ismodule(module := pkgutil.resolve_name(name)):
                    local = f"{alias.asname or alias.name}."
                    used = (use.split(".")[1] for use in uses if use.startswith(local))
                    yield from (f"{module.__name__}:{attribute}" for attribute in used)


def pinned_names() -> set[str]:
    return set(re.findall(r"^[\w.]+:\w+", PINNED.read_text(), re.MULTILINE))


def described(names: set[str]) -> Iterator[str]:
    for name in sorted(names):
        value = pkgutil.resolve_name(name)
        value = getattr(value, "fn", value)  # the Python function inside a Triton one
        yield from [name] if get_origin(value) else describe(name, value)


if __name__ == "__main__":
    PINNED.write_text("\n".join(described(pinned_names() | imported_names())) + "\n")
