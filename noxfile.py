"""Name packages after `--`, then any pytest options: `nox -s tests -- logprob core -x`.

`vllm`, `matrix`, `installs`, `lower-bounds` and `with-verl` make environments of their own. The
other sessions run in the one that runs nox, so they install nothing and need no network.
"""

import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests"]

# Python, torch, and the CUDA release of that torch's default build. torch brings its own Triton.
MATRIX = {
    "torch2.9-cu12": ("3.11", "2.9.*", "12"),
    "torch2.11-cu13": ("3.12", "2.11.*", "13"),
    "torch2.16-cu13": ("3.13", "2.16.*", "13"),
}
TEST_TOOLS = ("hypothesis", "pytest", "pytest-timeout", "pytest-xdist")
# What the integration tests import besides their framework.
INTEGRATION_TEST_TOOLS = (
    *TEST_TOOLS,
    "accelerate",
    "megatron-core",
    "peft",
    "transformers[kernels]",
)
# Tested models that the oldest transformers doesn't have.
LATER_MODELS = "deepseek_v4 or glm5_next or step3p7"
# What an old transformers' own code can't do: a hybrid's mask in one graph, and pickling gpt-oss.
LATER_ABILITIES = "(one_graph_with_checkpointing and qwen3_next) or (copy_stays_patched and lambda)"
IN_PARALLEL = ("--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal")

ROOT = Path(__file__).parent
RELEASED = {
    path.parent.name: path.parent for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
OPERATORS = {name: path for name, path in RELEASED.items() if (path / "csrc").is_dir()}
PACKAGES = {"core": ROOT / "shared", **RELEASED, "tools": ROOT / "tools"}
TESTED_HERE = {name: path for name, path in PACKAGES.items() if name != "vllm"}
USED_BY_MODELS = ["adaln", "attention", "linattn", "logprob", "matmul", "moe", "norm", "swiglu"]


def split_arguments(session: nox.Session, known: dict[str, Path]) -> tuple[list[str], list[str]]:
    """The packages named, or all of them, and the options that follow."""
    arguments = session.posargs
    count = next((at for at, text in enumerate(arguments) if text.startswith("-")), len(arguments))
    if unknown := set(arguments[:count]) - known.keys():
        session.error(f"no package {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    return arguments[:count] or list(known), arguments[count:]


def pytest_command(session: nox.Session, *options: str) -> list[str]:
    names, more = split_arguments(session, TESTED_HERE)
    folders = [str(PACKAGES[name] / "tests") for name in names]
    return [sys.executable, "-m", "pytest", *folders, *options, *more]


@nox.session
def tests(session: nox.Session) -> None:
    """The CPU suite: references, and Triton kernels in the interpreter."""
    session.run(*pytest_command(session, *IN_PARALLEL))


@nox.session
def vllm(session: nox.Session) -> None:
    """The plug-in's tests in real vLLM, with the torch that it pins. Takes `--gpu`."""
    on_gpu = "--gpu" in session.posargs
    workspace = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (verl,) = workspace["tool"]["uv"]["dependency-metadata"]
    with Outside(session, sys.executable) as outside:
        names = ("core", *USED_BY_MODELS, "models", "vllm")
        wheels = outside.build("--wheel", *names, cuda="on" if on_gpu else "off")
        outside.install(*wheels, "vllm==0.35.0", "trl==1.20.*", *TEST_TOOLS, *verl["requires-dist"])
        outside.install("--no-deps", f"verl=={verl['version']}")  # it pins an older transformers
        # Each engine's process imports thousands of modules, so their bytecode is worth keeping.
        session.env["PYTHONDONTWRITEBYTECODE"] = ""
        tests = str(PACKAGES["vllm"] / "tests")
        outside.run("pytest", tests, *(() if on_gpu else IN_PARALLEL), *session.posargs)


@nox.session(name="gpu-tests")
def gpu_tests(session: nox.Session) -> None:
    """The GPU suite. It fails without a GPU, Triton or a package's extension."""
    session.run(*pytest_command(session, "--gpu"))


@nox.session
@nox.parametrize("tool", [nox.param(x, id=x) for x in ("memcheck", "racecheck", "synccheck")])
def sanitize(session: nox.Session, tool: str) -> None:
    """The lighter GPU tests of the kernels, under compute-sanitizer."""
    session.run(
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=1",
        *("--kernel-name-exclude", "kns=_ZN2at"),  # torch's own
        *pytest_command(session, "--gpu", "--sanitize"),
        # With torch's pool, a read past a tensor would land in its neighbour, unseen.
        env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {},
    )


@nox.session
def soak(session: nox.Session) -> None:
    """Thousands of random calls on a GPU, from several threads and streams."""
    session.run(sys.executable, "tools/soak.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, clang-format on the C++, and mypy on the source."""
    session.run(sys.executable, "-m", "ruff", "check")
    session.run(sys.executable, "-m", "ruff", "format", "--check")
    patterns = ("packages/*/csrc/**/*.*", "shared/include/samebits/**/*.*", "shared/tests/*.cu")
    native = [path for pattern in patterns for path in ROOT.glob(pattern)]
    session.run("clang-format", "--dry-run", "--Werror", *map(str, native), log=False)
    sources = [str(path / "src") for path in PACKAGES.values() if (path / "src").is_dir()]
    scripts = ["noxfile.py", *map(str, ROOT.glob("tools/*.py"))]
    environment = {"MYPYPATH": os.pathsep.join([*sources, "tools"])}
    session.run(sys.executable, "-m", "mypy", *sources, *scripts, env=environment)


@nox.session
def audit(session: nox.Session) -> None:
    """Every kernel, for spills, floating-point atomics and approximate instructions."""
    session.run(sys.executable, "tools/audit.py", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """The manual, in build/site. A broken link fails it."""
    session.run(sys.executable, "-m", "mkdocs", "build", "--config-file=docs/mkdocs.yml")


@nox.session
def release(session: nox.Session) -> None:
    """Builds and checks one package's release in dist/. It tags and uploads nothing."""
    session.run(sys.executable, "tools/release.py", *session.posargs)


@nox.session
@nox.parametrize("cell", [nox.param(name, id=name) for name in MATRIX])
def matrix(session: nox.Session, cell: str) -> None:
    """Each operator's wheel, installed alone with core and tested on one torch. Takes `--gpu`."""
    python, torch, cuda = MATRIX[cell]
    names, more = split_arguments(session, OPERATORS)
    for name in names:
        with Outside(session, python) as outside:
            wheels = outside.build("--wheel", "core", name, cuda="on")
            outside.install(*wheels, f"torch=={torch}")
            outside.python(f"import torch; assert torch.version.cuda.startswith('{cuda}.')")
            outside.check(name, built=True)
            # The interpreter can't show what this Triton compiles. Spills only cost time.
            outside.run("python", str(ROOT / "tools/audit.py"), "--allow-spills")
            outside.install(*TEST_TOOLS)
            tests = str(OPERATORS[name] / "tests")
            # pytest would anchor a relative pattern at the working directory, which is outside.
            alone = ("-m", "not peers", f"--ignore-glob={tests}/test_integration_*")
            outside.run("pytest", tests, *IN_PARALLEL, *alone, *more)


@nox.session
def installs(session: nox.Session) -> None:
    """Installs each operator as a user would: from a wheel, an sdist and the committed tree."""
    python, torch, _ = MATRIX["torch2.11-cu13"]
    for name in split_arguments(session, OPERATORS)[0]:
        with Outside(session, python) as outside:
            outside.install(*outside.build("--wheel", "core", name, cuda="on"), f"torch=={torch}")
            outside.check(name, built=True)
        with Outside(session, python) as outside:
            outside.install(*outside.build("--sdist", "core", name), f"torch=={torch}")
            outside.check(name, built=True)
        with Outside(session, python, nvcc=False) as outside:
            outside.install(f"git+{ROOT.as_uri()}#subdirectory=packages/{name}", f"torch=={torch}")
            outside.uv("pip", "uninstall", "triton")
            outside.check(name, built=False)
            if "Triton doesn't import" not in outside.run("samebits", "info", silent=True):
                session.error("samebits info doesn't say that Triton is missing")


@nox.session(name="lower-bounds")
def lower_bounds(session: nox.Session) -> None:
    """Each extra's integration tests, on the oldest framework that the extra allows."""
    names, more = split_arguments(session, RELEASED)
    more = ["-k", f"not ({LATER_MODELS} or {LATER_ABILITIES})", *more]
    for name in names:
        project = tomllib.loads((RELEASED[name] / "pyproject.toml").read_text())["project"]
        for extra, requirements in project.get("optional-dependencies", {}).items():
            oldest = [requirement.replace(">=", "==") for requirement in requirements]
            needed = [name, *USED_BY_MODELS, "sigma-h3"] if name == "models" else [name]
            run_integration_tests(session, needed, oldest, f"{name}/tests/*_{extra}*.py", more)


@nox.session(name="with-verl")
def with_verl(session: nox.Session) -> None:
    """Patched models, on the transformers that verl's and our extras resolve to."""
    extras = ["samebits-logprob[verl,trl]", "samebits-linattn[transformers]"]
    options = ["-k", f"not (test_integration_fla or {LATER_ABILITIES})", *session.posargs]
    for name in ("linattn", "models"):
        run_integration_tests(
            session, ["models", *USED_BY_MODELS], extras, f"{name}/tests/*", options
        )


def run_integration_tests(
    session: nox.Session, names: list[str], requirements: list[str], files: str, options: list[str]
) -> None:
    """Runs those that `files` matches, in a new environment with these operators."""
    python, torch, _ = MATRIX["torch2.11-cu13"]
    tests = [path for path in ROOT.glob(f"packages/{files}") if path.match("test_integration_*")]
    if not any(requirement.startswith("diffusers") for requirement in requirements):
        tests = [path for path in tests if "diffus" not in path.name]
    with Outside(session, python) as outside:
        wheels = outside.build("--wheel", "core", *names, cuda="off")
        outside.install(*wheels, *requirements, f"torch=={torch}", *INTEGRATION_TEST_TOOLS)
        outside.run("pytest", *map(str, sorted(tests)), *options)


class Outside:
    """A new virtual environment outside the checkout, removed on exit."""

    def __init__(self, session: nox.Session, python: str, nvcc: bool = True) -> None:
        self.session, self.folder = session, Path(tempfile.mkdtemp(prefix="samebits-"))
        self.environment: dict[str, str | None] = {"VIRTUAL_ENV": str(self.folder / "venv")}
        if not nvcc:  # CMake also looks beyond PATH, so it is sent to a place that has none
            self.environment["CUDACXX"] = str(self.folder / "nvcc")
            self.environment["SAMEBITS_CUDA"] = "auto"
        self.uv("venv", f"--python={python}", "venv")

    def __enter__(self) -> "Outside":
        return self

    def __exit__(self, *error: object) -> None:
        shutil.rmtree(self.folder)

    def uv(self, *arguments: str, **environment: str) -> None:
        with self.session.chdir(self.folder):
            self.session.run("uv", "--quiet", *arguments, env=self.environment | environment)

    def build(self, kind: str, *names: str, cuda: str = "auto") -> list[str]:
        for name in names:
            source = str(PACKAGES[name])
            self.uv("build", kind, "--python=venv", "--out-dir=dist", source, SAMEBITS_CUDA=cuda)
        return [str(path) for path in self.folder.glob("dist/samebits*")]

    def install(self, *requirements: str) -> None:
        self.uv("pip", "install", *requirements)

    def run(self, program: str, *arguments: str, silent: bool = False) -> str:
        with self.session.chdir(self.folder):
            command = (str(self.folder / "venv/bin" / program), *arguments)
            return str(self.session.run(*command, silent=silent, external=True))

    def python(self, code: str) -> None:
        self.run("python", "-c", code)

    def check(self, name: str, *, built: bool) -> None:
        """The operator brought core and no other, has its extension or says why not, and passes."""
        found = {path.name.split("-")[0] for path in self.folder.glob("venv/lib/*/*/samebits_*")}
        if found != {"samebits_core", f"samebits_{name.replace('-', '_')}"}:
            self.session.error(f"installing {name} brought {sorted(found)}")
        if ("built without CUDA" not in self.run("samebits", "info", silent=True)) != built:
            self.session.error(f"{name} should be built {'with' if built else 'without'} CUDA")
        self.run("samebits", "check")
