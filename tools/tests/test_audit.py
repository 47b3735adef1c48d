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
