import json
from dataclasses import replace

import pytest
import torch

from samebits.core.cli import main
from samebits.core.golden import target_name


def failures(document):
    findings = document["checks"][0]["findings"]
    return {(each["test"], each["direction"]) for each in findings if not each["passed"]}


def test_check_reports_what_ran_and_what_could_not(toy, capsys, run_json):
    status, document = run_json("check", "toy", "--device", "cpu")
    assert status == 0
    assert [check["ran"] for check in document["checks"]] == [["triton"], ["reference"]]
    assert len({check["fingerprint"] for check in document["checks"]}) == 1
    assert [row["backend"] for row in document["unavailable"]] == ["cuda"]

    assert main(["check", "toy"]) == 0
    printed = capsys.readouterr()
    assert printed.out.endswith("PASSED\n")
    assert "checking toy on reference" in printed.err


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda y, call: y.nextafter(y * 0), {("golden", "forward"), ("golden", "backward")}),
        (lambda y, call: y if call.other is None else y * 1.01, {("accuracy", "backward")}),
        (lambda y, call: y + (len(y) == 1), {("invariance", "both")}),
        (lambda y, call: y * torch.nan, {("accuracy", "forward")}),
        (lambda y, call: 1 / 0, {("run", "both")}),
    ],
    ids=["one ulp", "gradient", "batch", "nan", "crash"],
)
def test_check_finds_a_planted_fault(toy, capsys, run_json, monkeypatch, fault, expected):
    def multiply(call, out):
        out.y.copy_(fault(call.x * (call.x if call.other is None else call.other), call))

    monkeypatch.setattr("samebits.toy.reference.multiply", multiply)
    status, document = run_json("check", "toy", "--backend", "reference")
    assert status == 1
    assert failures(document) >= expected
    assert main(["check", "toy", "--backend", "reference"]) == 1
    assert "FAIL toy on reference" in capsys.readouterr().out


def test_check_compares_a_cut_call_with_the_whole(toy, run_json, monkeypatch):
    cut = replace(toy.SUITE.cases[0], same_as=lambda x: toy.square(x) + 1)
    monkeypatch.setattr(toy, "SUITE", replace(toy.SUITE, cases=[cut]))
    assert failures(run_json("check", "toy")[1]) == {("split", "forward")}


@pytest.mark.parametrize("command", ["info", "check", "bench"])
def test_a_named_backend_that_is_missing_fails(toy, command, capsys):
    assert main([command, "toy", "--backend", "cuda", "--device", "cpu"]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "nothing"], "operator 'nothing' is not installed"),
        (["info", "--device", "abacus"], "can't use 'abacus'"),
        (["bench", "--rounds", "0"], "must be a positive integer"),
        (["bench", "--output", "no/such/folder.json"], "must be in a folder that exists"),
        (["bench", "--output", "."], "must be a regular file"),
        (["bench", "--peer", "eager", "--no-peers"], "not allowed with"),
        (["bench", "toy", "--peer", "keen", "--device", "cpu"], "no 'keen' on cpu, but eager"),
    ],
)
def test_bad_arguments_exit_with_2(toy, arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_info_shows_what_is_missing_and_what_is_qualified(toy, capsys, run_json):
    main(["check", "toy", "--qualify", "--backend", "reference"])
    capsys.readouterr()
    status, document = run_json("info", "toy")
    assert status == 0
    assert [row["qualified"] for row in document["backends"]] == [False, False, True]
    assert "SAMEBITS_CUDA=on" in document["backends"][0]["not_installed"]


def test_a_suite_that_compares_nothing_fails(toy, capsys, monkeypatch):
    bare = replace(toy.SUITE.cases[0], oracle=None, batched=())
    monkeypatch.setattr(toy, "SUITE", replace(toy.SUITE, cases=[bare], golden=None))
    assert main(["check", "toy"]) == 1
    assert "its cases compare nothing" in capsys.readouterr().out


def test_tensor_core_kernels_are_compared_with_their_own_hashes(
    toy, run_json, monkeypatch, tmp_path
):
    golden, path = json.loads(toy.SUITE.golden.read_text()), tmp_path / "golden.json"
    monkeypatch.setattr(toy, "SUITE", replace(toy.SUITE, golden=path, tensor_cores=True))

    def compared(kernels):
        path.write_text(json.dumps(golden | {"kernels": kernels}))
        (check,) = run_json("check", "toy", "--backend", "triton", "--device", "cpu")[1]["checks"]
        return [each["passed"] for each in check["findings"] if each["test"] == "golden"]

    target = target_name("triton", torch.device("cpu"))
    assert compared({target: golden["cases"]}) == [True, True]
    assert compared({target: {"c": golden["cases"]["c"] | {"forward": "0"}}}) == [True, False]
    assert compared({"cuda sm_90": {}}) == []


def test_the_verdict_names_a_gpu_that_torch_cannot_use(
    toy, capsys, run_json, monkeypatch, tmp_path
):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU 0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert main(["check", "toy"]) == 1
    *_, unchecked, verdict = capsys.readouterr().out.splitlines()
    assert unchecked.startswith("Not checked on cuda: needs an NVIDIA GPU")
    assert verdict.startswith("INCOMPLETE: only the CPU was checked")
    assert "built without CUDA" in verdict
    document = run_json("check", "toy")[1]
    assert (document["passed"], "without CUDA" in document["gpu_problem"]) == (False, True)
    assert main(["check", "toy", "--device", "cpu"]) == 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["check", "toy"]) == 0
    assert "PASSED: only the CPU was checked" in capsys.readouterr().out


def test_a_package_adds_a_command(tmp_path, monkeypatch):
    (tmp_path / "exit_command.py").write_text(
        '"""Exit."""\n'
        "def add_arguments(parser): parser.add_argument('status', type=int)\n"
        "def run(arguments): return arguments.status + arguments.json\n"
    )
    info = tmp_path / "exit_command-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: exit-command\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[samebits.commands]\nexit = exit_command\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["exit", "6", "--json"]) == 7
