"""The example runs, and says what is true."""

import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/decode_and_training.py"


def test_only_pytorch_differs(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    pytorch, samebits = re.findall(r": (\d+) of 65536 values differ", capsys.readouterr().out)
    assert int(pytorch) > 0
    assert int(samebits) == 0
