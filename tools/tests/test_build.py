"""What a package's build compiles on each kind of machine."""

import os
import pty
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "packages" / "logprob"
# Stands in for CMake's search for compilers, and prints the extensions in place of building them.
NO_COMPILERS = """
function(enable_language)
endfunction()
function(find_package)
endfunction()
function(add_library name)
  add_custom_target(${name})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
endfunction()
function(pybind11_add_module name)
  add_custom_target(${name})
endfunction()
function(target_link_libraries module scope kernels)
  get_target_property(gpus ${kernels} CUDA_ARCHITECTURES)
  message(STATUS "builds ${module} for ${gpus}")
endfunction()
foreach(command target_include_directories target_compile_options target_link_options install)
  function(${command})
  endfunction()
endforeach()
"""


@pytest.fixture
def configure(tmp_path):
    def run(package=PACKAGE, *options, gpus="9.0", nvcc="12.8", **variables):
        """With an nvidia-smi and an nvcc that only print their answers."""
        for tool, answer in {"nvidia-smi": gpus, "nvcc": f"tools, release {nvcc}, V"}.items():
            (tmp_path / tool).write_text(f"#!/bin/sh\nprintf '{answer}\\n'\n")
            (tmp_path / tool).chmod(0o755)
        unset = dict.fromkeys(("SAMEBITS_CUDA", "SAMEBITS_CUDA_ARCHITECTURES"), "")
        path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        cmake = [sys.executable, "-m", "cmake", "-S", package, "-B", tmp_path / "build"]
        return subprocess.run(
            [*cmake, f"-DCMAKE_CUDA_COMPILER={tmp_path / 'nvcc'}", *options],
            env=os.environ | unset | path | variables,
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize(
    ("gpus", "variables", "portable", "for_hopper"),
    [
        ("No devices were found", {}, None, False),
        ("7.5", {}, None, False),
        ("8.6\n8.9", {}, "80", False),
        ("9.0\n9.0", {}, "90", True),
        ("12.0", {}, "90-virtual", False),
        ("8.0\n10.0\n9.0", {}, "80;90", True),
        ("9.0", {"SAMEBITS_CUDA": "off"}, None, False),
        ("", {"SAMEBITS_CUDA": "on"}, "80-real;90", True),
        ("", {"SAMEBITS_CUDA_ARCHITECTURES": "90-real"}, "90-real", True),
        ("9.0", {"SAMEBITS_CUDA": "on", "SAMEBITS_CUDA_ARCHITECTURES": "80"}, "80", False),
    ],
)
def test_only_what_the_gpus_can_run_is_built(
    configure, gpus, variables, portable, for_hopper, tmp_path
):
    (stubs := tmp_path / "stubs.cmake").write_text(NO_COMPILERS)
    result = configure(PACKAGE, f"-DCMAKE_PROJECT_INCLUDE={stubs}", gpus=gpus, **variables)
    assert result.returncode == 0, result.stderr
    expected = dict.fromkeys(("_C", "sampling"), portable) if portable else {}
    expected |= {"linear": "90a"} if for_hopper else {}
    assert dict(re.findall(r"builds (\w+) for (\S+)", result.stdout)) == expected
    assert bool(re.search(r"for sm_\d+.*: about \d+ minutes", result.stdout)) == bool(portable)


@pytest.mark.parametrize(
    ("mode", "status", "text"),
    [
        ("auto", 0, "nvcc is release 11.5: this package will run on Triton"),
        ("on", 1, "nvcc is release 11.5: put nvcc 12 or later on PATH"),
        ("yes", 1, "SAMEBITS_CUDA must be auto, on or off, got 'yes'"),
    ],
)
def test_an_nvcc_from_before_hopper_is_named(configure, mode, status, text):
    result = configure(nvcc="11.5", SAMEBITS_CUDA=mode)
    assert result.returncode == status
    assert text in " ".join(result.stderr.split())


def test_matmul_builds_without_any_compiler(configure, tmp_path):
    absent = str(tmp_path / "absent")
    matmul = PACKAGE.with_name("matmul")
    result = configure(matmul, "-UCMAKE_CUDA_COMPILER", CXX=absent, CUDACXX=absent)
    assert result.returncode == 0
    for text in ("nvcc was not found", "will give the same bits, slowly"):
        assert text in " ".join(result.stderr.split())


@pytest.mark.parametrize("has_terminal", [True, False])
def test_the_notice_reaches_the_terminal_past_a_captured_log(has_terminal):
    screen, terminal = pty.openpty()
    notice = [sys.executable, PACKAGE / "include/notice.py", "Compiling"]
    session = ["setsid", "--wait", *(["--ctty"] if has_terminal else [])]
    result = subprocess.run(
        [*session, *notice, "sh", "-c", "echo log; exit 3"], stdin=terminal, capture_output=True
    )
    os.write(terminal, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert (result.returncode, result.stdout, result.stderr) == (3, b"log\n", b"")
    assert (b"Compiling" in shown) == has_terminal


def test_the_workspace_binds_no_install_into_another_environment():
    """`uv pip install ./shared` obeys these settings, and would replace the user's torch."""
    settings = tomllib.loads((PACKAGE.parents[1] / "pyproject.toml").read_text())["tool"]["uv"]
    assert not settings.keys() & {"constraint-dependencies", "override-dependencies"}
