"""The audit must catch planted faults, and the golden writer must refuse changed bits."""

import json
import runpy
import subprocess
from dataclasses import replace
from pathlib import Path

import audit
import pytest
import triton

from samebits.core.suite import installed_suites

TOOLS = Path(__file__).parents[1]


def test_the_audit_catches_planted_faults(tmp_path):
    # Triton ships the assembler, so this needs no nvcc.
    ptx, binary = TOOLS / "tests" / "planted.ptx", tmp_path / "planted.cubin"
    ptxas = triton.knobs.nvidia.ptxas.path
    subprocess.run([ptxas, "-arch=sm_90", ptx, "-o", binary], check=True)

    def faults(portable):
        return {k.name: k.faults for k in audit.audit_binary(binary, ptx.read_text(), portable)}

    assert faults(portable=True) == {
        "clean": [],
        "atomic": ["floating-point atomic red.global.add.f32"],
        "approximate": ["approximate div.full.f32", "approximate ex2.approx.ftz.f32"],
        "stack": ["spills (1024 B stack, 0 B local)"],
    }
    assert faults(portable=False)["approximate"] == []


def test_only_one_bulk_add_that_takes_turns_is_allowed():
    name, add = "_ZN9attention23ordered_backward_kernelILi64EEEv", audit.ORDERED_ADD
    turn = [
        "ld.acquire.gpu.global.s32 %r1, [%rd1];",
        f"{add} [%rd2], [%r2], %r3;",
        "cp.async.bulk.wait_group 0;",
        "red.release.gpu.global.add.s32 [%rd1], 1;",
    ]
    ptx = "".join(turn)
    assert audit.unordered_atomics(name, ptx) == []
    assert audit.unordered_atomics("another_kernel", ptx) == [add]
    assert audit.unordered_atomics(name, ptx + turn[1]) == [add]
    assert audit.unordered_atomics(name, ptx + "red.global.add.f32") == ["red.global.add.f32"]
    assert audit.unordered_atomics(name, ptx.replace("wait_group", "wait_group.read")) == [add]
    for missing in (turn[0], turn[3]):
        assert audit.unordered_atomics(name, ptx.replace(missing, "")) == [add]


@pytest.mark.parametrize(
    ("faults", "allow_spills", "clean"),
    [
        ([], False, True),
        (["spills (8 B stack, 0 B local)"], False, False),
        (["spills (8 B stack, 0 B local)"], True, True),
        (["spills (8 B stack, 0 B local)", "approximate div.rn.ftz.f32"], True, False),
    ],
)
def test_only_spills_can_be_allowed(faults, allow_spills, clean, monkeypatch):
    for name in ("audit_cuda", "audit_triton"):
        monkeypatch.setattr(audit, name, lambda _: [audit.Audited("kernel", 32, faults)])
    assert audit.report("logprob", verbose=False, allow_spills=allow_spills) == clean


def test_golden_hashes_change_only_with_the_contract(tmp_path):
    write_golden = runpy.run_path(str(TOOLS / "write_golden.py"))["write_golden"]
    (suite,) = installed_suites(["logprob"])
    suite = replace(suite, cases=suite.cases[:1], golden=tmp_path / "golden.json")
    old = {"contract": suite.operator.contract, "cases": {suite.cases[0].name: {"forward": "0"}}}
    suite.golden.write_text(json.dumps(old))
    with pytest.raises(SystemExit, match="bits changed under contract"):
        write_golden(suite)
    assert json.loads(suite.golden.read_text()) == old

    write_golden(replace(suite, operator=replace(suite.operator, contract=old["contract"] + 1)))
    assert json.loads(suite.golden.read_text())["contract"] == old["contract"] + 1
