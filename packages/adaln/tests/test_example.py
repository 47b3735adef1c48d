import runpy
from pathlib import Path


def test_rollout_and_training_agree(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples/block.py"), run_name="__main__")
    assert "rollout and training agree on reference" in capsys.readouterr().out
