"""The example runs, and says what is true."""

import re
import runpy
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def test_rollout_and_training_agree(capsys):
    runpy.run_path(str(PACKAGE / "examples/rollout_and_training.py"), run_name="__main__")
    assert re.search(r"^samebits.*: 0 of 64000 values differ$", capsys.readouterr().out, re.M)
