"""The pytest plugin of samebits' own suites.

Tests that take `backend`, `kernels` or `device` run on the CPU, with Triton interpreted. Under
`--gpu` they run on the GPU instead, with the tests marked `gpu`, and the rest are left out. Nothing
is skipped: a missing GPU, Triton or extension fails.
"""

import os
from collections.abc import Iterator

import pytest
import torch
from hypothesis import HealthCheck, settings

from samebits.core import fast_path, op, use_backend


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu", action="store_true", help="run the GPU suite in place of the CPU's")
    parser.addoption("--sanitize", action="store_true", help="with --gpu: only the tests so marked")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "peers: imports a framework or another library's kernels")
    config.addinivalue_line(
        "markers", "sanitize: small and free of graphs, so run by compute-sanitizer"
    )
    on_gpu = config.getoption("gpu")
    if on_gpu and not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a GPU, and torch sees none")
    os.environ["TRITON_INTERPRET"] = "0" if on_gpu else "1"  # read when Triton is first imported
    os.environ.pop("SAMEBITS_BACKEND", None)
    if config.getoption("sanitize"):  # the sanitizer would take minutes over torch's many launches
        op.REFERENCE_DEVICES = ("cpu",)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    settings.register_profile(
        "samebits",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=5 if config.getoption("sanitize") else 25,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("samebits")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    kernels = ["triton", "cuda"] if metafunc.config.getoption("gpu") else ["triton"]
    backends = kernels if metafunc.config.getoption("sanitize") else ["reference", *kernels]
    for fixture, names in (("backend", backends), ("kernels", kernels)):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, names, indirect=True)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def wanted(item: pytest.Item) -> bool:
        if config.getoption("sanitize") and not item.get_closest_marker("sanitize"):
            return False
        if item.get_closest_marker("gpu"):
            return config.getoption("gpu")
        return not config.getoption("gpu") or "device" in getattr(item, "fixturenames", ())

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(autouse=True)
def no_earlier_plans() -> None:
    """Else the fast path would pass over what a test has mocked."""
    fast_path.forget()


@pytest.fixture
def device(request: pytest.FixtureRequest) -> torch.device:
    return torch.device("cuda:0" if request.config.getoption("gpu") else "cpu")


@pytest.fixture
def backend(request: pytest.FixtureRequest, device: torch.device) -> Iterator[str]:
    """Each backend in turn, named for the whole test."""
    with use_backend(request.param):
        yield request.param


@pytest.fixture
def kernels(request: pytest.FixtureRequest, device: torch.device) -> Iterator[str]:
    """As `backend`, without the reference."""
    with use_backend(request.param):
        yield request.param
