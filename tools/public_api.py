"""Prints the public names, signatures and flags, which tools/tests/public_api.txt pins."""

import argparse
import dataclasses
import importlib.util
import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

from samebits.core.cli import build_parser
from samebits.core.suite import installed_suites

_MORE_MODULES = ("core", "core.patching", "core.testing", "linattn.fla")


def public_modules() -> list[str]:
    packages = {".".join(s.operator.package.split(".")[:2]) for s in installed_suites()}
    packages.add("samebits.models")
    integrations = [
        module.name
        for parent in (f"{package}.integrations" for package in packages)
        if importlib.util.find_spec(parent)
        for module in pkgutil.iter_modules(importlib.import_module(parent).__path__, f"{parent}.")
    ]
    more = [f"samebits.{name}" for name in _MORE_MODULES]
    return sorted(name for name in (*packages, *integrations, *more) if "._" not in name)


def signature(function: Any) -> str:
    """Without annotations, whose text follows the version of Python."""
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(inspect.Signature(parameters))


def describe(name: str, value: Any) -> Iterator[str]:
    if not isinstance(value, type):
        yield name + (signature(value) if callable(value) else "")
    elif issubclass(value, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        fields = getattr(value, "_fields", ())
        if dataclasses.is_dataclass(value):
            fields = [field.name for field in dataclasses.fields(value)]
        yield name
        yield from (f"{name}.{x}: field {at}" for at, x in enumerate(fields) if x[0] != "_")
        for member, inner in vars(value).items():
            if member not in fields and (member[0] != "_" or (member == "__init__" and not fields)):
                yield f"{name}.{member}" + (signature(inner) if inspect.isfunction(inner) else "")


def flags(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        else:
            yield from (f"{parser.prog} {flag}" for flag in action.option_strings)


def public_api() -> list[str]:
    lines = list(flags(build_parser()))
    for module in map(importlib.import_module, public_modules()):
        for name in module.__all__:
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    return lines


if __name__ == "__main__":
    print(*public_api(), sep="\n")
