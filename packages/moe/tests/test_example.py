"""The example runs, and says what is true."""

import runpy
from pathlib import Path


def test_rollout_and_training_agree(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples/moe_layer.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert ": 0 of 16384 values differ" in printed
    assert "logits with a gradient: 256," in printed
