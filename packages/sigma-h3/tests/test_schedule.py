"""Schedules against diffusers' recorded outputs, and against the contract in exact arithmetic."""

import hashlib
import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from samebits.core import BackendError, trace
from samebits.core.testing import assert_same_bits
from samebits.sigma_h3 import schedule_from_sigmas, sigma_schedule, sigma_schedules
from samebits.sigma_h3.reference.schedule import count_on_host
from samebits.sigma_h3.schedules import provably_distinct

RECORDED_FILE = Path(__file__).with_name("upstream_schedules.json")
RECORDED = json.loads(RECORDED_FILE.read_text())["cases"]
SHIFTS = st.floats(-24, 40).map(lambda exponent: 2.0**exponent)


def sha256(tensor):
    return hashlib.sha256(tensor.cpu().numpy().astype("<f4").tobytes()).hexdigest()


def assert_as_recorded(case, device):
    schedule = sigma_schedule(case["num_points"], case["shift"], device=device)
    assert schedule.sigmas.device == schedule.timesteps.device == device
    assert schedule.num_model_evals == case["num_model_evals"], case
    assert sha256(schedule.sigmas) == case["sigmas_sha256"], case
    assert sha256(schedule.timesteps) == case["timesteps_sha256"], case


def by_the_contract(num_points, shift):
    """One scalar at a time."""
    f, last = np.float32, num_points - 1
    step, a, b = f(-1) / f(last), f(shift), f(shift - 1)
    sigmas = []
    for i in range(num_points):
        exact = Fraction(float(step)) * i + 1
        assert Fraction(float(exact)) == exact  # so that f(...) is the only rounding
        base = f(float(exact)) if i < num_points // 2 else f(0) - step * f(last - i)
        sigmas.append((a * base) / (f(1) + b * base))
    return torch.from_numpy(np.array([sigma for sigma, _ in groupby(sigmas)]))


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: f"{case['num_points']}-{case['shift']}")
def test_recorded_schedule_on_the_cpu(case):
    assert_as_recorded(case, torch.device("cpu"))


def test_recorded_schedules_on_every_backend(backend, device):
    interpreted = backend == "triton" and device.type == "cpu"
    for case in RECORDED:
        first_duplicates = (case["num_points"], case["shift"]) == (578529, 12.0)
        if not interpreted or case["num_points"] <= 1000 or first_duplicates:
            assert_as_recorded(case, device)


def test_a_cpu_without_fma_gives_the_same_bits():
    script = f"""
import runpy, torch
from samebits.core.check import check_suite
from samebits.sigma_h3.cases import SUITE
assert torch.backends.cpu.get_cpu_capability() in ("DEFAULT", "NO AVX")
here, cpu = runpy.run_path({__file__!r}), torch.device("cpu")
for case in here["RECORDED"]:
    here["assert_as_recorded"](case, cpu)
assert check_suite(SUITE, "reference", cpu).passed
"""
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@given(num_points=st.integers(2, 600), shift=SHIFTS)
@example(num_points=4096, shift=1e5)
@example(num_points=4097, shift=1e5)
@example(num_points=25, shift=math.nextafter(2.0**-25 + 2.0**-53, 1))
@example(num_points=25, shift=float(torch.finfo(torch.float32).max))
def test_any_schedule_follows_the_contract(num_points, shift, backend, device):
    sigmas = by_the_contract(num_points, shift)
    schedule = sigma_schedule(num_points, shift, device=device)
    assert sigmas.isfinite().all()
    assert_same_bits(schedule[:2], (sigmas, 1 - sigmas[:-1]))
    assert schedule.num_model_evals == len(sigmas) - 1 == count_on_host(num_points, shift) - 1


@pytest.mark.parametrize("shift", [2.0**-18, 1e-3, 0.3, 0.999, 1.0, 1.18, 3.0, 12.0, 77.7, 1e5])
def test_the_largest_provably_distinct_schedule_falls_strictly(shift):
    num_points = int(2**20 / max(shift, 1 / shift)) + 1
    assert provably_distinct(num_points, shift)
    assert not provably_distinct(num_points + 1, shift)
    assert (sigma_schedule(num_points, shift).sigmas.diff() < 0).all()


def test_one_call_gives_video_and_audio(backend, device):
    video, audio = sigma_schedules(50, device=device)
    assert_same_bits(video, sigma_schedule(50, 12, device=device))
    assert_same_bits(audio, sigma_schedule(50, 3, device=device))
    lengths = [each.num_model_evals for each in sigma_schedules(25, [1e8, 1, 3], device=device)]
    assert lengths == [7, 24, 24]


def test_no_result_is_cached(backend, device):
    sigma_schedule(25, 12.0, device=device).sigmas.zero_()
    assert sigma_schedule(25, 12.0, device=device).sigmas[0] == 1


def test_torch_defaults_choose_the_device_and_not_the_dtype():
    expected = sigma_schedule(25, 12.0), schedule_from_sigmas([1, 0.3, 0], shift=3)
    torch.set_default_dtype(torch.float64)
    try:
        actual = sigma_schedule(25, 12.0), schedule_from_sigmas([1, 0.3, 0], shift=3)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(actual, expected)
    with torch.device("meta"):
        assert schedule_from_sigmas([1, 0]).sigmas.is_meta
        assert_same_bits(sigma_schedule(25, 12.0, device="cpu"), expected[0])


def test_a_meta_schedule_has_the_real_length():
    with torch.device("meta"):
        schedule = sigma_schedule(578529, 12.0)
    assert schedule.sigmas.is_meta
    assert schedule.timesteps.shape == (578524,)


def test_a_backend_never_moves_the_result():
    with pytest.raises(BackendError, match="the device is cpu"):
        sigma_schedule(25, 12.0, backend="cuda")


def test_numpy_numbers_are_numbers():
    assert_same_bits(sigma_schedule(np.int64(25), np.float32(12)), sigma_schedule(25, 12))


def test_compiling_changes_nothing(device):
    def build(num_points, shift):
        return sigma_schedule(num_points, shift, device=device)

    torch.compiler.reset()
    whole = torch.compile(build, fullgraph=True, backend="aot_eager")
    for arguments in ((25, 12.0), (50, 12.0), (51, 3.0)):
        assert_same_bits(whole(*arguments), build(*arguments))
    assert_same_bits(torch.compile(build, backend="aot_eager")(25, 1e8), build(25, 1e8))


@pytest.mark.parametrize(
    ("num_points", "shift", "message"),
    [
        (1, 12.0, "num_points must be at least 2"),
        (-3, 12.0, "num_points must be at least 2"),
        (25.0, 12.0, "num_points must be an integer"),
        ("25", 12.0, "num_points must be an integer"),
        (True, 12.0, "num_points must be an integer"),
        (2**24 + 1, 12.0, r"num_points must be at most 2\^24"),
        (25, 0, "shift must be positive"),
        (25, -1.0, "shift must be positive"),
        (25, math.nan, "shift must be positive"),
        (25, math.inf, "non-finite schedule: it overflows"),
        (25, 1e39, "non-finite schedule: it overflows"),
        pytest.param(25, 10**400, "non-finite schedule", id="beyond float64"),
        (25, 2.0**-25, "non-finite schedule: .* divides by zero"),
        (25, 1e-300, "non-finite schedule: .* divides by zero"),
    ],
)
def test_bad_numbers_are_explained(num_points, shift, message):
    with pytest.raises(ValueError, match=message):
        sigma_schedule(num_points, shift)
    with pytest.raises(ValueError, match=message):
        sigma_schedules(num_points, (3.0, shift))


def test_bad_types_are_named():
    with pytest.raises(TypeError, match="shift must be a number"):
        sigma_schedule(25, "12")
    with pytest.raises(TypeError, match="shifts must be a sequence"):
        sigma_schedules(25, 12.0)
    with pytest.raises(ValueError, match="device must name a torch device"):
        sigma_schedule(25, 12.0, device="gpu")
    for sigmas in (None, ["1", "0"], torch.tensor([1j, 0])):
        with pytest.raises(TypeError, match="sigmas must be"):
            schedule_from_sigmas(sigmas)


@pytest.mark.parametrize(
    ("sigmas", "shift", "message"),
    [
        ([0.0], None, "at least two values"),
        ([1, 0.5], None, "end at 0, got 0.5"),
        ([1, 0.5, 0.6, 0], None, "fall strictly in float32, got 0.5 at 1"),
        ([1, 1 - 1e-9, 0], None, "fall strictly"),
        ([1, 0.5, 0], 1e9, "shifted by .* must fall strictly"),
        ([math.inf, 0], None, "finite"),
        ([1, math.nan, 0], None, "finite"),
        ([1, 0], 0.0, "shift must be positive"),
    ],
)
def test_bad_explicit_sigmas_are_explained(sigmas, shift, message):
    with pytest.raises(ValueError, match=message):
        schedule_from_sigmas(sigmas, shift=shift)


def test_explicit_sigmas_are_copied_to_the_device(device):
    given = torch.tensor([1.0, 0.25, 0.0], device=device)
    schedule = schedule_from_sigmas(given, device=device)
    given.zero_()
    assert schedule.sigmas.device == schedule.timesteps.device == device
    assert (schedule.sigmas.tolist(), schedule.timesteps.tolist()) == ([1, 0.25, 0], [0, 0.75])


@pytest.mark.gpu
@pytest.mark.parametrize("shift", [1e-4, 1.0, 12.0, 1e8])
def test_the_largest_schedule(shift, kernels, device):
    expected = sigma_schedule(2**24, shift, device=device, backend="reference")
    assert_same_bits(sigma_schedule(2**24, shift, device=device), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("arguments", [(25, 12.0), (87000, 12.0), (25, 1e8), (4096, 1e5)])
def test_a_small_schedule_never_waits(arguments, backend, device):
    """A graph can't be captured around a wait, and captures only the current stream."""
    expected, graph = sigma_schedule(*arguments, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        schedule = sigma_schedule(*arguments, device=device)
    schedule.sigmas.fill_(math.nan)
    graph.replay()
    assert_same_bits(schedule, expected)


@pytest.mark.gpu
def test_any_name_of_the_gpu_takes_cuda_even_on_a_new_thread(device):
    with trace() as records, ThreadPoolExecutor(1) as pool:
        for name in ("cuda", "cuda:0", 0, torch.device("cuda")):
            schedule = pool.submit(sigma_schedule, 25, 12.0, device=name).result()
            assert schedule.sigmas.device == device
    assert {record.backend for record in records} == {"cuda"}
