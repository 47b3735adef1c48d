"""The example runs, and says what is true."""

import runpy
from pathlib import Path


def test_only_pytorch_differs(capsys):
    example = Path(__file__).parents[1] / "examples/decode_and_training.py"
    runpy.run_path(str(example), run_name="__main__")
    counts = [line.split(": ")[1].split()[0] for line in capsys.readouterr().out.splitlines()]
    assert [count == "0" for count in counts] == [False, True]
