"""The example runs, and says what is true."""

import runpy
from pathlib import Path


def test_only_a_rounded_master_agrees_with_the_rollout(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples/residual_stream.py"), None, "__main__")
    unrounded, rounded = capsys.readouterr().out.splitlines()
    assert ": 0 of" not in unrounded
    assert rounded.endswith("weight_dtype: 0 of 64000 values differ")
