import multiprocessing
import sys
import threading
import warnings
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from samebits.core import (
    BackendError,
    FallbackWarning,
    TraceRecord,
    qualification,
    strict,
    trace,
    use_backend,
)

GPU = torch.device("cuda:0")


@pytest.fixture
def machine(toy, monkeypatch):
    """A pretended GPU machine, whose facts a test may change before it chooses a backend."""
    facts = SimpleNamespace(capability=(9, 0), driver_error="")
    extension = SimpleNamespace(probe=lambda index: facts.driver_error)
    monkeypatch.setitem(sys.modules, "samebits.toy._C", extension)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: facts.capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Pretended GPU")
    monkeypatch.setattr(torch.cuda, "device", lambda device: ExitStack())
    return facts


def choose(toy, width=1, named=None, device=GPU):
    return toy.TOY.choose(toy.Product(torch.empty(width), None), device, named)


def test_the_fastest_backend_whose_domain_holds_the_call(toy, machine):
    assert (choose(toy).backend, choose(toy).reason) == ("cuda", "")
    assert (choose(toy, 11).backend, choose(toy, 11).reason) == (
        "triton",
        "cuda: x is wider than 10",
    )
    with pytest.warns(FallbackWarning, match="wider than 10; triton: x is wider than 100"):
        assert choose(toy, 101).backend == "reference"
    with warnings.catch_warnings(action="error"):
        assert choose(toy, 102).backend == "reference"  # warned once
    assert choose(toy).backend == "cuda"


def test_without_the_extension_triton_runs(toy, machine, monkeypatch):
    monkeypatch.delitem(sys.modules, "samebits.toy._C")
    assert choose(toy).backend == "triton"
    assert "SAMEBITS_CUDA=on" in choose(toy).reason


def test_a_driver_that_the_build_cannot_serve(toy, machine):
    machine.driver_error = "driver too old"
    assert choose(toy).backend == "triton"
    assert "driver too old" in choose(toy).reason


@pytest.mark.parametrize("cause", ["ROCm", "sm_75", "mps", "Triton doesn't import"])
def test_what_lands_on_the_reference(cause, toy, machine, monkeypatch):
    if cause == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "6.4")
    elif cause == "sm_75":
        machine.capability = (7, 5)
    elif cause != "mps":
        machine.driver_error = "no driver"
        monkeypatch.setitem(sys.modules, "triton", None)
    device = torch.device("mps") if cause == "mps" else GPU
    with pytest.warns(FallbackWarning, match=cause):
        assert choose(toy, device=device).backend == "reference"
    with pytest.raises(BackendError, match=cause):
        choose(toy, named="triton", device=device)


def test_a_named_backend_never_falls_back(toy, machine):
    with pytest.raises(BackendError, match="wider than 10; a named backend never falls back"):
        choose(toy, 11, "cuda")
    with pytest.raises(BackendError, match="needs an NVIDIA GPU, and the device is cpu"):
        toy.square(torch.ones(1), backend="cuda")


def test_strict_mode_never_falls_back(toy, machine):
    qualification.update(
        {qualification.describe(toy.TOY, name, GPU): "" for name in ("cuda", "triton")}
    )
    with strict():
        assert choose(toy).backend == "cuda"
        with pytest.raises(BackendError, match="strict mode never falls back"):
            choose(toy, 11)


def ran(toy, **options):
    with trace() as records:
        toy.square(torch.ones(1), **options)
    return records[0].backend


def test_the_argument_overrides_the_block_which_overrides_the_environment(toy, monkeypatch):
    assert ran(toy) == "reference"
    monkeypatch.setenv("SAMEBITS_BACKEND", "triton")
    assert ran(toy) == "triton"
    with use_backend("reference"):
        assert (ran(toy), ran(toy, backend="triton")) == ("reference", "triton")
    with use_backend(None):
        assert ran(toy) == "reference"
    assert ran(toy) == "triton"


def test_an_unknown_name_says_where_it_came_from(toy, monkeypatch):
    with pytest.raises(ValueError, match=r"name must be .* got 'fast'"), use_backend("fast"):
        pass
    monkeypatch.setenv("SAMEBITS_BACKEND", "CUDA")
    with pytest.raises(ValueError, match=r"SAMEBITS_BACKEND must be .* got 'CUDA'"):
        ran(toy)


def test_blocks_are_process_wide_and_may_close_in_any_order(toy):
    first, second, seen = ExitStack(), ExitStack(), []
    first.enter_context(use_backend("cuda"))
    second.enter_context(use_backend("triton"))
    first.close()
    thread = threading.Thread(target=lambda: seen.append(ran(toy)))
    thread.start()
    thread.join()
    second.close()
    assert (seen, ran(toy)) == (["triton"], "reference")


def test_backward_uses_the_backend_and_trace_of_its_forward(toy):
    with use_backend("triton"), trace() as records:
        y = toy.square(torch.ones(1, requires_grad=True))
    with use_backend("cuda"), trace() as later:
        y.backward()
    assert records == [
        TraceRecord("toy", "toy_square", direction, "triton", "cpu", "named by the caller")
        for direction in ("forward", "backward")
    ]
    assert later == records[1:]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_call(toy):
    child = multiprocessing.get_context("fork").Process(target=toy.square, args=[torch.ones(1)])
    child.start()
    child.join()
    assert child.exitcode == 0
