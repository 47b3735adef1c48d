"""What a package's build does on a machine that can't compile its kernels."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "packages" / "logprob"


@pytest.mark.parametrize(
    ("mode", "status", "text"),
    [
        ("auto", 0, "nvcc is release 11.5: this package will run on Triton"),
        ("on", 1, "nvcc is release 11.5: put nvcc 12 or later on PATH"),
        ("yes", 1, "SAMEBITS_CUDA must be auto, on or off, got 'yes'"),
    ],
)
def test_an_nvcc_from_before_hopper_is_named(mode, status, text, tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.5, V11.5.119'\n")
    nvcc.chmod(0o755)
    cmake = [sys.executable, "-m", "cmake", "-S", PACKAGE, "-B", tmp_path / "build"]
    result = subprocess.run(
        [*cmake, f"-DCMAKE_CUDA_COMPILER={nvcc}"],
        env=os.environ | {"SAMEBITS_CUDA": mode},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status
    assert text in " ".join(result.stderr.split())


def test_matmul_builds_without_any_compiler(tmp_path):
    cmake = [sys.executable, "-m", "cmake", "-S", PACKAGE.with_name("matmul"), "-B", tmp_path]
    absent = str(tmp_path / "absent")
    result = subprocess.run(
        cmake,
        env=os.environ | {"CXX": absent, "CUDACXX": absent, "SAMEBITS_CUDA": "auto"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0
    assert "will give the same bits, slowly" in " ".join(result.stderr.split())


def test_the_workspace_binds_no_install_into_another_environment():
    """`uv pip install ./shared` obeys these settings, and would replace the user's torch."""
    settings = tomllib.loads((PACKAGE.parents[1] / "pyproject.toml").read_text())["tool"]["uv"]
    assert not settings.keys() & {"constraint-dependencies", "override-dependencies"}
