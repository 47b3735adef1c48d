"""These tests run real vLLM, in the environment that `nox -s vllm` makes."""

import os
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "models/tests"))  # for its tiny models


def pytest_configure(config):
    """Engines in other processes read these too."""
    os.environ.update(
        SAMEBITS_VLLM="1",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_USE_FLASHINFER_SAMPLER="0",
        # Nothing may look outside the machine.
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        MASTER_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    if not config.getoption("gpu"):
        platform = str(HERE / "cpu_platform")
        sys.path.append(platform)
        paths = [platform, *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(CUDA_VISIBLE_DEVICES="", PYTHONPATH=os.pathsep.join(paths))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny model, saved as it would be published."""
    from .checkpoints import save

    return lambda *args, **kwargs: save(tmp_path_factory.mktemp("model"), *args, **kwargs)
