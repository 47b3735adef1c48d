"""The verl walkthrough's two commands, each in a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples/grpo_with_verl.py"
STEP = r"ratio from (\S+) to (\S+), (\d+) of (\d+) log-probs differ, gradient norm (\S+)"


@pytest.mark.parametrize("patched", [True, False])
def test_the_ratio_is_1_only_when_patched(patched, checkpoint, device, tmp_path):
    # verl imports a value head from any TRL that it finds, and the tested TRL has none.
    (tmp_path / "without_trl.py").write_text("import sys\n\nsys.modules['trl'] = None\n")
    modules = ["without_trl"] + ["verl_on_cpu"] * (device.type == "cpu")
    modules += ["use_samebits"] * patched
    variables = {
        "VERL_USE_EXTERNAL_MODULES": ",".join(modules),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")])),
        "VLLM_CPU_KVCACHE_SPACE": "1",
    }
    steps = 3 if patched else 1
    example = subprocess.run(
        [
            sys.executable,
            EXAMPLE,
            f"--model={checkpoint('qwen3')}",
            f"--steps={steps}",
            "--tokens=6",
        ],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(example.stdout)
    assert example.returncode == 0
    found = [tuple(map(float, line)) for line in re.findall(STEP, example.stdout)]
    assert len(found) == steps
    for least, most, differing, tokens, gradient_norm in found:
        assert ((least, most, differing) == (1, 1, 0)) if patched else differing > tokens / 2
        assert gradient_norm > 0  # so the next step's weights are new
