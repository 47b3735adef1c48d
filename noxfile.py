"""Sessions run in the environment that runs nox, so they install nothing and need no network.

Name packages after `--`, then any pytest options: `nox -s tests -- logprob core -x`.
"""

import os
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests"]

ROOT = Path(__file__).parent
OPERATORS = {
    path.parent.name: path.parent for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
PACKAGES = {"core": ROOT / "shared", **OPERATORS, "tools": ROOT / "tools"}


def split_arguments(session: nox.Session) -> tuple[list[str], list[str]]:
    """The packages named, or all of them, and the options that follow."""
    arguments = session.posargs
    count = next((at for at, text in enumerate(arguments) if text.startswith("-")), len(arguments))
    if unknown := set(arguments[:count]) - PACKAGES.keys():
        session.error(f"no package {', '.join(sorted(unknown))}; there are {', '.join(PACKAGES)}")
    return arguments[:count] or list(PACKAGES), arguments[count:]


def pytest_command(session: nox.Session, *options: str) -> list[str]:
    names, more = split_arguments(session)
    folders = [str(PACKAGES[name] / "tests") for name in names]
    return [sys.executable, "-m", "pytest", *folders, *options, *more]


@nox.session
def tests(session: nox.Session) -> None:
    """The CPU suite: references, and Triton kernels in the interpreter."""
    session.run(*pytest_command(session, "--numprocesses=auto", "--maxprocesses=8"))


@nox.session(name="gpu-tests")
def gpu_tests(session: nox.Session) -> None:
    """The GPU suite. It fails without a GPU, Triton or a package's extension."""
    session.run(*pytest_command(session, "--gpu"))


@nox.session
@nox.parametrize(
    "tool", ["memcheck", "racecheck", "synccheck"], ids=["memcheck", "racecheck", "synccheck"]
)
def sanitize(session: nox.Session, tool: str) -> None:
    """The lighter GPU tests of the kernels, under compute-sanitizer."""
    session.run(
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=1",
        *pytest_command(session, "--gpu", "-m", "sanitize"),
        # With torch's pool, a read past a tensor would land in its neighbour, unseen.
        env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and mypy on the source."""
    session.run(sys.executable, "-m", "ruff", "check")
    session.run(sys.executable, "-m", "ruff", "format", "--check")
    sources = [str(path / "src") for path in PACKAGES.values() if (path / "src").is_dir()]
    scripts = ["noxfile.py", *map(str, ROOT.glob("tools/*.py"))]
    environment = {"MYPYPATH": os.pathsep.join(sources)}
    session.run(sys.executable, "-m", "mypy", *sources, *scripts, env=environment)


@nox.session
def audit(session: nox.Session) -> None:
    """Every kernel, for spills, floating-point atomics and approximate instructions."""
    session.run(sys.executable, "tools/audit.py", *session.posargs)
