"""Releases of a small package, in a repository of its own."""

import json
import subprocess
import tomllib
import zipfile
from pathlib import Path

import pytest
import release
from packaging.requirements import Requirement


class Repository:
    def __init__(self, root):
        self.root, self.folder = root / "repository", root / "repository/packages/my-op"
        (self.folder / "src/samebits/my_op").mkdir(parents=True)
        (self.folder / "src/samebits/my_op/cuda.py").touch()
        self.git("init")
        self.commit()

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *arguments], cwd=self.root, check=True)

    def commit(self, version="0.1.0", noted="0.1.0", contract=1, kernels=None, **cases):
        golden = {"contract": contract, "cases": cases or {"first": "aa"}}
        golden |= {} if kernels is None else {"kernels": kernels}
        (self.folder / "src/samebits/my_op/golden.json").write_text(json.dumps(golden))
        (self.folder / "pyproject.toml").write_text(f'[project]\nversion = "{version}"\n')
        (self.folder / "CHANGELOG.md").write_text(f"# my-op\n\n## {noted}\n")
        self.git("add", ".")
        self.git("commit", "--allow-empty", "--no-gpg-sign", "--message=change")

    def release(self, name="my-op", version="0.1.0", file="_C.cpython-312.so"):
        wheel = self.root.parent / f"samebits_my_op-{version}-cp312-cp312-linux_x86_64.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(f"samebits/my_op/{file}", "")
        return release.main([name, "--wheels", str(wheel)], self.root)


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


def test_new_cases_and_a_new_contract_are_fit(repository, capsys):
    repository.commit(first="aa", second="bb")
    assert repository.release() == 0
    repository.git("tag", "my-op-v0.1.0")
    assert repository.release("my-op-v0.1.0") == 0
    repository.commit("0.2.0", "0.2.0", contract=2, first="cc")
    assert repository.release(version="0.2.0") == 0
    assert "git tag my-op-v0.2.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("commit", "options", "reason"),
    [
        ({}, {"file": "cuda.py"}, "no CUDA extension in samebits/my_op"),
        ({}, {"version": "0.0.9"}, "isn't a wheel of my-op-v0.1.0"),
        ({}, {"name": "my-op-v0.2.0"}, "the tag has version 0.2.0"),
        ({"first": "ab"}, {}, "no higher contract number: first"),
        ({"renamed": "aa"}, {}, "no higher contract number: first"),
        ({"contract": 0}, {}, "no higher contract number: first"),
        ({"version": "0.1.1"}, {}, "no section '## 0.1.1'"),
    ],
)
def test_an_unfit_release_is_refused(repository, commit, options, reason, capsys):
    repository.commit(**commit)
    assert repository.release(**options) == 1
    assert reason in capsys.readouterr().err


def test_only_the_listed_hash_may_be_replaced(repository):
    replaced = {"forward": release.REPLACED_INPUTS[0]}
    for forward, status in (("bb", 0), ("cc", 1)):
        repository.commit(first="aa", second=replaced)
        repository.commit(first="aa", second={"forward": forward})
        assert repository.release() == status


def test_a_wheel_without_its_cpu_kernel_is_refused(repository, capsys):
    (repository.folder / "csrc/cpu").mkdir(parents=True)
    assert repository.release() == 1
    assert "has no CPU kernel" in capsys.readouterr().err


def test_the_packages_ask_for_todays_versions_of_each_other():
    """uv ignores these ranges in a workspace, so nothing else would notice a stale one."""
    root = Path(release.__file__).parents[1]
    names = ["core", *(path.parent.name for path in root.glob("packages/*/pyproject.toml"))]
    packages = {name: release.Package(root, name) for name in names}
    for package in packages.values():
        assert f"\n## {package.version}\n" in (package.folder / "CHANGELOG.md").read_text()
        project = tomllib.loads((package.folder / "pyproject.toml").read_text())["project"]
        for requirement in map(Requirement, project["dependencies"]):
            if requirement.name.startswith("samebits-"):
                version = packages[requirement.name.removeprefix("samebits-")].version
                assert version in requirement.specifier, (package.name, requirement)


def test_a_used_version_and_uncommitted_changes_are_refused(repository, capsys):
    repository.git("tag", "my-op-v0.1.0")
    repository.commit()
    (repository.folder / "new.py").touch()
    assert repository.release() == 1
    errors = capsys.readouterr().err
    assert "raise the version" in errors
    assert "uncommitted" in errors


def test_deleted_hashes_and_a_tag_on_a_later_commit_are_refused(repository, capsys):
    repository.git("rm", "--quiet", "*golden.json")
    for _ in range(2):
        repository.git("commit", "--allow-empty", "--no-gpg-sign", "--message=change")
    repository.git("tag", "my-op-v0.1.0")
    repository.git("checkout", "HEAD~")
    assert repository.release() == 1
    errors = capsys.readouterr().err
    assert "no higher contract number: first" in errors
    assert "raise the version" in errors


def test_hashes_count_from_the_commit_that_added_the_tool(repository):
    repository.commit(first="bb")
    (repository.root / "tools").mkdir()
    (repository.root / "tools/release.py").touch()
    repository.commit(first="bb")
    assert repository.release() == 0
    repository.commit(first="aa")
    assert repository.release() == 1


def test_tensor_core_kernels_keep_their_hashes_on_hopper(repository, capsys):
    kernels = {"cuda sm_90": {"first": "bb"}, "triton 3.6 sm_90": {"first": "cc"}}
    repository.commit(kernels=kernels)
    assert repository.release() == 0
    repository.commit(kernels=kernels | {"cuda sm_90": {"first": "dd"}})
    assert repository.release() == 1
    assert "no higher contract number: first on cuda sm_90" in capsys.readouterr().err
    repository.commit(contract=2, kernels={"cuda sm_90": {"first": "dd"}})
    assert repository.release() == 1
    assert "missing for triton on sm_90" in capsys.readouterr().err
