"""The example runs as written."""

import re
import runpy
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def test_toy_grpo_learns_with_a_ratio_of_one(capsys):
    runpy.run_path(str(PACKAGE / "examples" / "toy_grpo.py"))["train"]("cpu", rounds=20)
    rounds = re.findall(r"reward (\S+), .* (\S+)$", capsys.readouterr().out, re.MULTILINE)
    assert [drift for _, drift in rounds] == ["0.0"] * 20
    assert float(rounds[0][0]) < -2
    assert float(rounds[-1][0]) > -1
