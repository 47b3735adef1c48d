"""The example runs, and says what is true."""

import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/flux_grpo.py"
ROUND = re.compile(r"reward (\S+), (\d+) of 48 first ratios aren't 1")


def test_ratios_are_exactly_1_only_when_patched_and_the_reward_rises(device, capsys):
    runpy.run_path(str(EXAMPLE))["main"](["--device", str(device)])
    patched, unpatched = map(ROUND.findall, capsys.readouterr().out.split("Unpatched:"))
    assert [int(differing) for _, differing in patched] == [0] * 8
    # Once the adapters aren't zero, autocast moves nearly every ratio on any machine.
    assert all(int(differing) > 24 for _, differing in unpatched[1:])
    assert float(patched[-1][0]) > float(patched[0][0]) + 0.3
