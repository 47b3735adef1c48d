"""The soak's trials pass on the reference, and it reports a planted fault."""

import soak
import torch
from soak_trials import TRIALS, Draw, swiglu

from samebits.core.suite import installed_suites


def test_every_operator_has_a_trial_that_passes():
    assert sorted(TRIALS) == [suite.operator.name for suite in installed_suites()]
    for trial in TRIALS.values():
        for seed in range(2):
            trial(Draw(seed, "reference", torch.device("cpu")))


def test_a_result_that_follows_the_batch_fails(monkeypatch, capsys):
    for name in ("swiglu", "packed_swiglu"):
        true = getattr(swiglu, name)
        monkeypatch.setattr(swiglu, name, lambda true=true, **call: (y := true(**call)) * len(y))
    options = ["--device=cpu", "--backend=triton", "--trials=4", "--threads=1"]
    assert soak.main(["swiglu", *options]) == 1
    assert "swiglu --backend triton --seed" in capsys.readouterr().out
