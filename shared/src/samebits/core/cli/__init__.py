"""The `samebits` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points

import torch

from samebits.core.cli import bench, check, info
from samebits.core.settings import BACKENDS
from samebits.core.suite import installed_suites

_OWN = {"info": info, "check": check, "bench": bench}


def build_parser(*, with_added: bool = True) -> argparse.ArgumentParser:
    """A package adds a command by a `samebits.commands` entry point.

    That names a module with `add_arguments(parser)` and `run(arguments)`.
    """
    parser = argparse.ArgumentParser("samebits", description="Inspect, check and time samebits.")
    commands = parser.add_subparsers(required=True, metavar="command")
    added = entry_points(group="samebits.commands") if with_added else ()
    for name, module in (_OWN | {entry.name: entry.load() for entry in added}).items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        if name in _OWN:
            command.add_argument("operators", nargs="*", metavar="operator", help="default: all")
            command.add_argument(
                "--backend",
                action="append",
                choices=BACKENDS,
                default=[],
                help="may be repeated; fails if it is unavailable",
            )
        command.add_argument("--device", type=_device, help="default: the GPU, else the CPU")
        command.add_argument("--json", action="store_true", help="print JSON in place of a table")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success and 1 on a failure. Bad arguments exit with 2."""
    argv = sys.argv[1:] if argv is None else argv
    # `info` must work when another package is too broken to import.
    parser = build_parser(with_added=not (argv and argv[0] in _OWN))
    arguments = parser.parse_args(argv)
    if "operators" not in arguments:
        return arguments.run(arguments)
    arguments.backend = list(dict.fromkeys(arguments.backend))
    try:
        suites = installed_suites(arguments.operators)
    except LookupError as error:
        parser.error(str(error))
    try:
        return arguments.run(suites, arguments)
    except argparse.ArgumentTypeError as error:  # one that depends on the other arguments
        parser.error(str(error))


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"can't use {name!r}: {error}") from error
