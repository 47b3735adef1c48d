import runpy
from pathlib import Path


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "decode_equals_training.py"))
    assert "decode equals training in all 25600 outputs" in capsys.readouterr().out
