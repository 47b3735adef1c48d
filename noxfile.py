"""Name packages after `--`, then any pytest options: `nox -s tests -- logprob core -x`.

`vllm`, `matrix`, `installs`, `lower-bounds` and `with-verl` make environments of their own. The
other sessions run in the one that runs nox. `matrix` and `release` fetch their nvcc by micromamba.
"""

import os
import re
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
    "torch2.9-cu12": ("3.11", "2.9.*", "12.8"),
    "torch2.11-cu13": ("3.12", "2.11.*", "13.0"),
    "torch2.16-cu13": ("3.13", "2.16.*", "13.2"),
}
RELEASE_CUDA = "12.8"  # older drivers also run it
VLLM = "vllm==0.35.0"
TEST_TOOLS = ("hypothesis", "pytest", "pytest-timeout", "pytest-xdist")
# What the tests of patches import, besides the framework that they patch.
MODEL_TOOLS = ("accelerate", "peft", "transformers[kernels]")
INTEGRATION_TEST_TOOLS = (*TEST_TOOLS, *MODEL_TOOLS, "megatron-core")
# Tested models that the oldest transformers doesn't have.
LATER_MODELS = "deepseek_v4 or glm5_next or step3p7"
# What an old transformers' own code can't do: a hybrid's mask in one graph, and pickling gpt-oss.
LATER_ABILITIES = "(one_graph_with_checkpointing and qwen3_next) or (copy_stays_patched and lambda)"
# Each process of a test run imports thousands of modules, so their bytecode is worth keeping.
KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
IN_PARALLEL = ("--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal")

ROOT = Path(__file__).parent
RELEASED = {"core": ROOT / "shared"} | {
    path.parent.name: path.parent for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
OPERATORS = [name for name, path in RELEASED.items() if (path / "csrc").is_dir()]
PACKAGES = RELEASED | {"tools": ROOT / "tools"}
TESTED_HERE = {name: path for name, path in PACKAGES.items() if name != "vllm"}
USED_BY_MODELS = ["adaln", "attention", "linattn", "logprob", "matmul", "moe", "norm", "swiglu"]
# All that installing a package may bring of ours.
BRINGS = {name: {"core", name} for name in RELEASED} | {
    "models": {"core", *USED_BY_MODELS, "models"},
    "vllm": {"core", *USED_BY_MODELS, "models", "vllm"},
}
EXTRAS = {"models": "[transformers]"}  # for its main job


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
    session.run(*pytest_command(session, *IN_PARALLEL), env=KEEP_BYTECODE)


@nox.session
def vllm(session: nox.Session) -> None:
    """The plug-in's tests in real vLLM, with the torch that it pins. Takes `--gpu`."""
    on_gpu = "--gpu" in session.posargs
    workspace = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (verl,) = workspace["tool"]["uv"]["dependency-metadata"]
    with Outside(session, sys.executable) as outside:
        wheels = outside.build("--wheel", ["vllm"], cuda="on" if on_gpu else "off")
        outside.install(*wheels.values(), VLLM, "trl==1.20.*", *TEST_TOOLS, *verl["requires-dist"])
        outside.install("--no-deps", f"verl=={verl['version']}")  # it pins an older transformers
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
    scripts = ["noxfile.py", "shared/include/notice.py", *map(str, ROOT.glob("tools/*.py"))]
    environment = {"MYPYPATH": os.pathsep.join([*sources, "tools"])}
    session.run(sys.executable, "-m", "mypy", *sources, *scripts, env=environment)


@nox.session
def audit(session: nox.Session) -> None:
    """Every kernel, for spills, floating-point atomics and approximate instructions.

    It reads the built extensions, so a machine with no Hopper GPU needs `SAMEBITS_CUDA=on`.
    """
    session.run(sys.executable, "tools/audit.py", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """The manual, in build/site. A broken link fails it."""
    session.run(sys.executable, "-m", "mkdocs", "build", "--config-file=docs/mkdocs.yml")


@nox.session
def release(session: nox.Session) -> None:
    """Builds and checks each package's release in dist/. It tags and uploads nothing."""
    names, more = split_arguments(session, RELEASED)
    compiler = fetch_nvcc(session, RELEASE_CUDA) if set(names) & set(OPERATORS) else {}
    for name in names:
        session.run(sys.executable, "tools/release.py", name, *more, env=compiler)


@nox.session
@nox.parametrize("cell", [nox.param(name, id=name) for name in MATRIX])
def matrix(session: nox.Session, cell: str) -> None:
    """Each package's wheel, built with one torch's CUDA and tested on that torch. Takes `--gpu`."""
    python, torch, cuda = MATRIX[cell]
    names, more = split_arguments(session, RELEASED)
    with Outside(session, python) as outside:
        wheels = outside.build("--wheel", names, cuda="on", **fetch_nvcc(session, cuda))
        for name in names:
            outside.install_alone(name, wheels, f"torch=={torch}")
            outside.python(f"import torch; assert torch.version.cuda == '{cuda}'")
            outside.check(name, built=True)
            if name in OPERATORS:
                # The interpreter can't show what this Triton compiles. Spills only cost time.
                outside.run("python", str(ROOT / "tools/audit.py"), "--allow-spills")
            outside.install(*TEST_TOOLS, *(() if name in OPERATORS else MODEL_TOOLS))
            outside.run("pytest", *tests_on_any_torch(name), *IN_PARALLEL, *more)


def tests_on_any_torch(name: str) -> list[str]:
    """Trainers and vLLM hold torch to their own versions, so their tests are left out."""
    tests = RELEASED[name] / "tests"
    if name == "vllm":
        return [str(tests / "test_loading.py")]
    if name == "models":
        return [str(path) for path in sorted(tests.glob("test_integration_transformers*.py"))]
    # pytest would anchor a relative pattern at the working directory, which is outside.
    return [str(tests), "-m", "not peers", f"--ignore-glob={tests}/test_integration_*"]


def fetch_nvcc(session: nox.Session, cuda: str) -> dict[str, str]:
    """From conda-forge, since NVIDIA's wheels for CUDA 12 hold only the assembler."""
    prefix = ROOT / ".nox" / f"cuda-{cuda}"
    if not (prefix / "bin/nvcc").exists():
        create = ("create", "--yes", "--quiet", f"--prefix={prefix}", "--channel=conda-forge")
        session.run("micromamba", *create, "cuda-nvcc-impl", f"cuda-version={cuda}")
    return {"CUDACXX": str(prefix / "bin/nvcc")}


@nox.session
@nox.parametrize("source", [nox.param(x, id=x) for x in ("wheel", "sdist", "git")])
def installs(session: nox.Session, source: str) -> None:
    """Installs each package as a user would, and runs it. `SAMEBITS_CUDA=off` saves the nvcc."""
    python, torch, _ = MATRIX["torch2.11-cu13"]
    names, _ = split_arguments(session, RELEASED)
    cuda = "off" if source == "git" else os.environ.get("SAMEBITS_CUDA", "on")
    with Outside(session, python) as outside:
        outside.environment["SAMEBITS_CUDA"] = cuda
        if source == "git":  # the committed tree, in which uv finds a package's siblings by itself
            url = f"git+{ROOT.as_uri()}#subdirectory="
            files = {name: f"{url}{path.relative_to(ROOT)}" for name, path in RELEASED.items()}
        else:
            files = outside.build(f"--{source}", names, cuda=cuda)
        for name in names:
            offered = {name: files[name]} if source == "git" else files
            outside.install_alone(name, offered, VLLM if name == "vllm" else f"torch=={torch}")
            if source == "git" and name in OPERATORS:  # the barest machine has no Triton either
                outside.uv("pip", "uninstall", "triton")
                if "Triton doesn't import" not in outside.run("samebits", "info", silent=True):
                    session.error("samebits info doesn't say that Triton is missing")
            outside.check(name, built=cuda == "on")
            if name == "vllm":
                outside.install(*TEST_TOOLS)
                tests = RELEASED[name] / "tests/test_as_users_run_it.py"
                outside.run("pytest", str(tests), "-k", "server")


@nox.session(name="lower-bounds")
def lower_bounds(session: nox.Session) -> None:
    """Each extra's integration tests, on the oldest framework that the extra allows."""
    names, more = split_arguments(session, RELEASED)
    more = ["-k", f"not ({LATER_MODELS} or {LATER_ABILITIES})", *more]
    for name in names:
        project = tomllib.loads((RELEASED[name] / "pyproject.toml").read_text())["project"]
        for extra, requirements in project.get("optional-dependencies", {}).items():
            oldest = [requirement.replace(">=", "==") for requirement in requirements]
            needed = [name, "sigma-h3"] if name == "models" else [name]
            run_integration_tests(session, needed, oldest, f"{name}/tests/*_{extra}*.py", more)


@nox.session(name="with-verl")
def with_verl(session: nox.Session) -> None:
    """Patched models, on the transformers that verl's and our extras resolve to."""
    extras = ["samebits-logprob[verl,trl]", "samebits-linattn[transformers]"]
    options = ["-k", f"not (test_integration_fla or {LATER_ABILITIES})", *session.posargs]
    for name in ("linattn", "models"):
        run_integration_tests(session, ["models"], extras, f"{name}/tests/*", options)


def run_integration_tests(
    session: nox.Session, names: list[str], requirements: list[str], files: str, options: list[str]
) -> None:
    """Runs those that `files` matches, in a new environment with these packages."""
    python, torch, _ = MATRIX["torch2.11-cu13"]
    tests = [path for path in ROOT.glob(f"packages/{files}") if path.match("test_integration_*")]
    if not any(requirement.startswith("diffusers") for requirement in requirements):
        tests = [path for path in tests if "diffus" not in path.name]
    with Outside(session, python) as outside:
        wheels = outside.build("--wheel", names, cuda="off").values()
        outside.install(*wheels, *requirements, f"torch=={torch}", *INTEGRATION_TEST_TOOLS)
        outside.run("pytest", *map(str, sorted(tests)), *options)


class Outside:
    """A new virtual environment outside the checkout, removed on exit."""

    def __init__(self, session: nox.Session, python: str) -> None:
        self.session, self.folder = session, Path(tempfile.mkdtemp(prefix="samebits-"))
        self.interpreter = python
        self.environment = KEEP_BYTECODE | {
            "VIRTUAL_ENV": str(self.folder / "venv"),
            "PYTHONPYCACHEPREFIX": str(self.folder / "bytecode"),  # which outlives `empty`
        }
        self.empty()

    def __enter__(self) -> "Outside":
        return self

    def __exit__(self, *error: object) -> None:
        shutil.rmtree(self.folder)

    def uv(self, *arguments: str, **environment: str) -> None:
        with self.session.chdir(self.folder):
            self.session.run("uv", "--quiet", *arguments, env=self.environment | environment)

    def empty(self) -> None:
        self.uv("venv", "--clear", f"--python={self.interpreter}", "venv")

    def build(self, kind: str, names: list[str], cuda: str, **environment: str) -> dict[str, str]:
        """The URL of a file for each of these packages, and for each that they bring."""
        files = {}
        for name in sorted({other for asked in names for other in BRINGS[asked]}):
            options = (kind, "--python=venv", f"--out-dir=dist/{name}", str(RELEASED[name]))
            self.uv("build", *options, SAMEBITS_CUDA=cuda, **environment)
            (file,) = self.folder.glob(f"dist/{name}/samebits*")
            files[name] = file.as_uri()
        return files

    def install(self, *requirements: str) -> None:
        self.uv("pip", "install", *requirements)

    def install_alone(self, name: str, files: dict[str, str], *others: str) -> None:
        """Asks for one of our files, and leaves it to the package to ask for the rest."""
        self.empty()
        offered = self.folder / "constraints.txt"
        offered.write_text("".join(f"samebits-{x} @ {url}\n" for x, url in files.items()))
        requirement = f"samebits-{name}{EXTRAS.get(name, '')} @ {files[name]}"
        self.install(f"--constraints={offered}", requirement, *others)
        found = self.folder.glob("venv/lib/*/*/samebits_*.dist-info")
        brought = {x.name.split("-")[0].removeprefix("samebits_").replace("_", "-") for x in found}
        if brought != BRINGS[name]:
            self.session.error(f"installing {name} brought {sorted(brought)}")

    def run(self, program: str, *arguments: str, silent: bool = False) -> str:
        with self.session.chdir(self.folder):
            command = (str(self.folder / "venv/bin" / program), *arguments)
            return str(
                self.session.run(*command, env=self.environment, silent=silent, external=True)
            )

    def python(self, code: str) -> None:
        self.run("python", "-c", code)

    def check(self, name: str, *, built: bool) -> None:
        """The package has its extensions or says why not, and does its main job."""
        if name == "core":  # it has no operator to check
            self.run("samebits", "--help", silent=True)
            return
        if ("built without CUDA" not in self.run("samebits", "info", silent=True)) != built:
            self.session.error(f"{name} should be built {'with' if built else 'without'} CUDA")
        if name in OPERATORS:
            self.run("samebits", "check")
        elif name == "models":
            self.run("samebits", "drift", "--tokens=4")
        page = (RELEASED[name] / "README.md").read_text()
        (self.folder / "sample.py").write_text(re.findall(r"(?ms)^```python\n(.*?)^```", page)[0])
        self.run("python", "sample.py")
