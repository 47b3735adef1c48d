import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from samebits.core import trace

ROOT = Path(__file__).parents[2]


def test_a_plain_import_loads_no_framework():
    script = """
import sys
from importlib.metadata import entry_points
assert [point.load() for point in entry_points(group="samebits.operators")]
print({"diffusers", "fla", "transformers", "trl", "verl"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_drift_example_on_a_real_model():
    with trace() as records:
        reports = runpy.run_path(str(ROOT / "examples" / "rollout_drift.py"))["compare"](3)
    assert [report.tokens for report in reports.values()] == [6] * 3
    assert reports["patched, the rest in float64"].differing == 0
    assert {record.op for record in records} == {"swiglu", "selected_logprob"}


@pytest.mark.parametrize(
    ("what", "lines"),
    [
        (
            "speed",
            ["adaln on reference", "causal-conv1d on reference, linattn on reference, swiglu"],
        ),
        ("drift", ["patched: none of these 0.00% of 2 log", "none of these 0.00% of outputs"]),
    ],
)
def test_the_measurements_on_tiny_layers(capsys, what, lines):
    runpy.run_path(str(ROOT / "tools" / "measure_integrations.py"))["main"]([what, "--tiny"])
    printed = " ".join(capsys.readouterr().out.split())
    assert [line for line in lines if line not in printed] == []
