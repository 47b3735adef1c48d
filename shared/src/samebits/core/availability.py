"""Whether a backend can run on a device, by hardware and build alone."""

import importlib
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import torch

OLDEST_GPU = (8, 0)
NOT_BUILT = (
    "built without CUDA, which takes nvcc 12 or later and a GPU that runs these kernels "
    "(or SAMEBITS_CUDA=on); then reinstall, in a clone by `uv sync --reinstall`"
)


def why_unavailable(package: str, backend: str, device: torch.device) -> str | None:
    """What keeps `package`'s backend from running on `device`, or None."""
    if backend == "reference":
        return None
    if not has_backend(package, backend):
        return "this operator has no such backend"
    if backend == "triton":
        interpreted = device.type == "cpu" and interpreting()
        return (None if interpreted else _wrong_device(device)) or _missing_triton(device)
    return _wrong_device(device) or _missing_extension(package, device)


def has_backend(package: str, backend: str) -> bool:
    return importlib.util.find_spec(f"{package}.{backend}") is not None


def interpreting() -> bool:
    """Whether Triton runs its kernels in Python."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_no_extension(package: str) -> str | None:
    if not has_backend(package, "cuda"):
        return None
    try:
        importlib.import_module(f"{package}._C")
    except ModuleNotFoundError:
        return NOT_BUILT
    except ImportError as error:
        return f"its extension doesn't load ({error})"
    return None


def _wrong_device(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"needs an NVIDIA GPU, and the device is {device.type}"
    if torch.version.hip is not None:  # ROCm also calls its devices "cuda"
        return "needs an NVIDIA GPU, and this is ROCm"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < OLDEST_GPU:
        return f"needs sm_80 or later, and the GPU is sm_{major}{minor}"
    return None


def why_gpu_is_unusable() -> str | None:
    """None if torch can use a GPU, or the machine has none."""
    if torch.cuda.is_available() or not _has_gpu():
        return None
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    setting = "" if visible is None else f"CUDA_VISIBLE_DEVICES is {visible!r}; "
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return setting + " ".join(str(error).split())
    return setting + "torch.cuda.is_available() is False"


def _has_gpu() -> bool:
    """By the driver's device files, which WSL lacks, or else by its tool."""
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    tool = shutil.which("nvidia-smi")
    return tool is not None and subprocess.run([tool, "-L"], capture_output=True).returncode == 0


def why_no_triton() -> str | None:
    try:
        importlib.import_module("triton")
    except ImportError as error:
        return f"Triton doesn't import ({error}); install the version that your torch names"
    return None


def _missing_triton(device: torch.device) -> str | None:
    if reason := why_no_triton():
        return reason
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if device.type == "cuda" and not has_compiler:
        return "Triton needs a C compiler; install gcc or set CC"
    return None


def _missing_extension(package: str, device: torch.device) -> str | None:
    if reason := why_no_extension(package):
        return reason
    extension, parent = importlib.import_module(f"{package}._C"), package.rpartition(".")[0]
    # An operator in a subpackage also uses its parent's kernels, unless its extension says not.
    uses_parent = "." in parent and not getattr(extension, "standalone", False)
    if uses_parent and (reason := _missing_extension(parent, device)):
        return reason
    with torch.cuda.device(device):
        error = extension.probe(device.index)
    return f"this build can't serve the driver or GPU ({error})" if error else None
