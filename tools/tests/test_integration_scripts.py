import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_plain_import_loads_no_framework():
    script = """
import sys
from importlib.metadata import entry_points
assert [point.load() for point in entry_points(group="samebits.operators")]
print({"diffusers", "fla", "transformers", "trl", "verl"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_measurements_on_tiny_layers(capsys):
    runpy.run_path(str(ROOT / "tools" / "measure_integrations.py"))["main"](["--tiny"])
    printed = capsys.readouterr().out
    assert "adaln on reference" in printed
    assert "linattn on reference" in printed
