import json
from dataclasses import replace

import pytest
import torch

from samebits.core.bench import run as timing
from samebits.core.cli import main
from samebits.core.suite import Peer

CPU = torch.device("cpu")


def with_benchmarks(toy, monkeypatch, *changes):
    benchmarks = [replace(toy.SUITE.benchmarks[0], **change) for change in changes]
    monkeypatch.setattr(toy, "SUITE", replace(toy.SUITE, benchmarks=benchmarks))


def raising(error):
    def call(*_):
        raise error

    return call


def test_bench_times_both_directions_beside_the_limit(toy, run_json):
    status, document = run_json("bench", "toy", "--rounds", "2", "--device", "cpu")
    entries = document["benchmarks"][0]["entries"]
    assert status == 0
    assert [entry["contender"] for entry in entries] == ["memory limit", "reference", "eager"]
    for entry in entries:
        assert list(entry["timings"]) == ["forward", "with backward"]
        assert entry["timings"]["forward"]["wall_us"] > 0
    assert main(["bench", "toy", "--case", "no such case"]) == 1


def test_bench_refuses_to_time_a_wrong_result(toy, run_json, monkeypatch):
    monkeypatch.setattr("samebits.toy.reference.multiply", lambda call, out: out.y.zero_())
    status, document = run_json("bench", "toy", "--rounds", "1", "--device", "cpu")
    ours = document["benchmarks"][0]["entries"][1]
    assert (status, ours["timings"]) == (1, {})
    assert "differs from eager" in ours["problem"]


@pytest.mark.gpu
def test_bench_on_a_gpu_reports_time_memory_and_absent_peers(toy, run_json, monkeypatch):
    peers = {
        "absent": Peer(lambda: __import__("no_such_peer")),
        "wrong": Peer(lambda: lambda x: -x),
    }
    with_benchmarks(toy, monkeypatch, {"peers": peers, "compiled": False})
    status, document = run_json("bench", "toy", "--rounds", "2")
    entries = {entry["contender"]: entry for entry in document["benchmarks"][0]["entries"]}
    assert status == 0
    assert entries["triton"]["timings"]["forward"]["gpu_us"] > 0
    assert entries["eager"]["timings"]["forward"]["peak_bytes"] == 2048
    assert entries["absent"]["problem"].startswith("not installed")
    assert "differs from eager" in entries["wrong"]["problem"]


def test_an_interrupted_run_leaves_its_finished_cases(toy, run_json, monkeypatch, tmp_path):
    path = tmp_path / "run.json"
    arguments = ("bench", "toy", "--rounds", "1", "--device", "cpu", "--output", str(path))
    with_benchmarks(toy, monkeypatch, {"name": "first"}, {"name": "second"})
    _, printed = run_json(*arguments)
    assert json.loads(path.read_text()) == printed
    assert printed["complete"]

    with_benchmarks(toy, monkeypatch, {}, {"inputs": raising(KeyboardInterrupt())})
    with pytest.raises(KeyboardInterrupt):
        main(arguments)
    kept = json.loads(path.read_text())
    assert [each["case"] for each in kept["benchmarks"]] == ["first"]
    assert (kept["passed"], kept["complete"]) == (True, False)


def test_a_case_too_large_for_the_device_fails_alone(toy, capsys, run_json, monkeypatch):
    large = {"name": "large", "inputs": raising(torch.OutOfMemoryError("80 GiB"))}
    with_benchmarks(toy, monkeypatch, large, {})
    status, document = run_json("bench", "toy", "--rounds", "1", "--device", "cpu")
    failed, timed = (each["entries"] for each in document["benchmarks"])
    assert status == 1
    assert [entry["problem"] for entry in failed] == ["OutOfMemoryError: 80 GiB"]
    assert timed[1]["timings"]["forward"]["wall_us"] > 0
    assert main(["bench", "toy", "--rounds", "1", "--device", "cpu"]) == 1
    assert "OutOfMemoryError: 80 GiB" in capsys.readouterr().out


def test_peers_are_chosen_by_name(toy, run_json, monkeypatch):
    peers = {name: Peer(lambda: toy.eager) for name in ("one", "two")}
    monkeypatch.setattr("samebits.core.cli.bench.peers_of", lambda *_: peers)
    for options, expected in (([], [*peers]), (["--peer", "two"], ["two"]), (["--no-peers"], [])):
        _, document = run_json("bench", "toy", "--rounds", "1", "--device", "cpu", *options)
        entries = document["benchmarks"][0]["entries"]
        assert [entry["contender"] for entry in entries[2:]] == expected


def test_a_peer_with_a_bad_backward_has_its_forward_timed(toy):
    peers = {"half": Peer(lambda: lambda x: x * x.detach())}
    *_, entry = timing.run_benchmark(toy.SUITE, toy.SUITE.benchmarks[0], CPU, [], peers, 1)
    assert list(entry.timings) == ["forward"]
    assert entry.problem.startswith("backward: AssertionError: differs from eager")


def test_a_cost_that_repeats_is_timed_as_its_mean(toy, monkeypatch):
    """Like decode, where one call in a period writes the state."""
    calls = []

    def run(x, backend):
        calls.append(None)
        return x * x

    class Clock(timing.Clock):
        def __init__(self, device):
            self.on_gpu = True

        def gpu_time(self, call, _):
            call()
            return 50.0 if len(calls) % 4 == 0 else 10.0

        def peak_bytes(self, _):
            return 0

        def _wait(self):
            pass

    monkeypatch.setattr(timing, "Clock", Clock)
    benchmark = replace(toy.SUITE.benchmarks[0], run=run, backward=None, period=4)
    _, entry = timing.run_benchmark(toy.SUITE, benchmark, CPU, ["reference"], {}, 3)
    assert entry.timings["forward"].gpu_us == 20
