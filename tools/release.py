"""Builds one package's sdist and wheel in dist/, and refuses a release that is unfit.

Name the package, as `swiglu`, or its tag, as `swiglu-v0.1.0`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The forward hashes of inputs that a case no longer has. norm's "layer folds" went from 300 rows to
# 131 before its first release, with the same arithmetic.
REPLACED_INPUTS = ("26625bc20cf9dd7b255eeb5eaeb815b7dbcbb8f21c575dbe7a8dfdd21f3d2cf4",)


@dataclass(frozen=True)
class Package:
    root: Path  # of the repository
    name: str

    @property
    def folder(self) -> Path:
        return self.root / ("shared" if self.name == "core" else f"packages/{self.name}")

    @property
    def version(self) -> str:
        return tomllib.loads((self.folder / "pyproject.toml").read_text())["project"]["version"]

    @property
    def tag(self) -> str:
        return f"{self.name}-v{self.version}"

    def git(self, *arguments: str) -> str:
        command = ["git", "-C", str(self.root), *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def faults_of_source(package: Package) -> Iterator[str]:
    if package.git("status", "--porcelain"):
        yield "the working tree has uncommitted changes"
    if f"## {package.version}" not in (package.folder / "CHANGELOG.md").read_text().splitlines():
        yield f"CHANGELOG.md has no section '## {package.version}'"
    tags = ("tag", "--list", package.tag)
    if package.git(*tags) != package.git(*tags, "--points-at", "HEAD"):
        yield f"{package.tag} already names another commit; raise the version"
    if package.git("rev-parse", "--is-shallow-repository") == "true":
        yield "the clone is shallow, so earlier golden hashes can't be compared"
    yield from faults_of_golden_hashes(package)


def faults_of_golden_hashes(package: Package) -> Iterator[str]:
    """Each set committed since the project has had releases must live on, in some file."""
    current = [json.loads(path.read_text()) for path in package.folder.glob("src/**/golden.json")]
    for golden in current:
        yield from unpinned_kernels(golden)
    pattern = f"{package.folder.relative_to(package.root).as_posix()}/src/*golden.json"
    options = ("--format=%h", "--name-only", "--no-renames", "--diff-filter=AM")
    since = package.git("log", "-1", "--format=%h", "--diff-filter=A", "--", "tools/release.py")
    spans = [(f"{since}..",), ("-1", since)] if since else [()]
    logs = [package.git("log", *options, *span, "--", pattern) for span in spans]
    for line in " ".join(logs).split():
        if "/" not in line:
            commit = line
            continue
        old = json.loads(package.git("show", f"{commit}:{line}"))
        differences = [changed_cases(old, new) for new in current]
        if changed := min(differences, key=len, default=list(old["cases"])):
            yield (
                f"golden hashes differ from those of {commit} with no higher contract number: "
                + ", ".join(changed)
            )
            return


def unpinned_kernels(golden: dict[str, Any]) -> Iterator[str]:
    """A tensor-core operator's every case must be pinned on Hopper, for both kinds of kernel."""
    for backend in ("cuda", "triton") if "kernels" in golden else ():
        if not any(
            target.startswith(backend)
            and target.endswith("sm_90")
            and cases.keys() == golden["cases"].keys()
            for target, cases in golden["kernels"].items()
        ):
            yield f"golden hashes are missing for {backend} on sm_90: run write_golden.py there"


def changed_cases(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Cases may be added. One may change or go only together with the contract's number."""
    if new["contract"] != old["contract"]:
        return [] if new["contract"] > old["contract"] else list(old["cases"])
    now = pinned(new)
    changed = {name: hashes for name, hashes in pinned(old).items() if now.get(name) != hashes}
    return [name for name, x in changed.items() if not any(y in str(x) for y in REPLACED_INPUTS)]


def pinned(golden: dict[str, Any]) -> dict[str, Any]:
    """The reference's hashes by case, and a tensor-core operator's by case and target."""
    targets = golden.get("kernels", {}).items()
    return golden["cases"] | {
        f"{name} on {target}": hashes for target, cases in targets for name, hashes in cases.items()
    }


def faults_of_wheel(package: Package, wheel: Path) -> Iterator[str]:
    if not wheel.name.startswith(f"samebits_{package.name.replace('-', '_')}-{package.version}-"):
        yield f"{wheel.name} isn't a wheel of {package.tag}"
    with zipfile.ZipFile(wheel) as archive:
        files = [Path(name) for name in archive.namelist()]
    built = {file.parent for file in files if file.match("_C*.so")}
    backends = [*package.folder.glob("src/**/cuda.py"), *package.folder.glob("src/**/cuda/")]
    for backend in backends if package.name != "core" else ():
        if (owner := backend.parent.relative_to(package.folder / "src")) not in built:
            yield f"{wheel.name} has no CUDA extension in {owner}"
    if (package.folder / "csrc/cpu").is_dir() and not any(x.match("_cpu*.so") for x in files):
        yield f"{wheel.name} has no CPU kernel"


def build(package: Package) -> list[Path]:
    """The wheel is made from the sdist, which proves the sdist whole."""
    target = package.root / "dist" / package.tag
    shutil.rmtree(target, ignore_errors=True)
    command = ["uv", "build", f"--out-dir={target}", str(package.folder)]
    for_every_gpu = {"SAMEBITS_CUDA": "on", "SAMEBITS_CUDA_ARCHITECTURES": ""}
    subprocess.run(command, check=True, env=os.environ | for_every_gpu)
    return list(target.glob("*.whl"))


def main(arguments: list[str], root: Path = Path(__file__).parents[1]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package")
    parser.add_argument("--wheels", nargs="+", type=Path, help="check these, and build nothing")
    options = parser.parse_args(arguments)
    name, _, tagged = options.package.partition("-v")
    package = Package(root, name)
    if not (package.folder / "pyproject.toml").is_file():
        parser.error(f"package must be core or a folder of packages/, got {name!r}")
    faults = list(faults_of_source(package))
    if tagged and tagged != package.version:
        faults.append(f"the tag has version {tagged}, and pyproject.toml has {package.version}")
    if not faults:
        wheels = options.wheels or build(package)
        faults = [fault for wheel in wheels for fault in faults_of_wheel(package, wheel)]
    for fault in faults:
        print(f"refused: {fault}", file=sys.stderr)
    if not faults:
        # One at a time: GitHub starts no workflow when over three tags are pushed together.
        push = f"git tag {package.tag} && git push origin {package.tag}"
        print(f"{package.tag} is fit. To publish: {push}")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
