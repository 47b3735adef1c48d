"""The tuning tool scores every rule, and fails on one that changes a bit."""

from dataclasses import replace

import pytest
import tune_matmul

from samebits.matmul import linear
from samebits.matmul.benchmarks import BENCHMARKS
from samebits.matmul.cases import sample
from samebits.matmul.triton import tiles


def inputs(device):
    return {name: x.to(device) for name, x in sample((2,), (16, 8)).items()}


SMALL = replace(next(x for x in BENCHMARKS if x.backward), inputs=inputs)


@pytest.fixture(autouse=True)
def a_short_sweep(monkeypatch):
    monkeypatch.setattr(tune_matmul, "SWEEP", dict(list(tune_matmul.SWEEP.items())[:2]))


def test_every_rule_is_scored(device, capsys):
    tune_matmul.tune([SMALL], device, rounds=1)
    printed = capsys.readouterr().out
    assert "16x32x64x4x8" in printed
    for rule in tune_matmul.RULES:
        assert f"linear with backward, {rule}: mean" in printed


def test_bits_that_follow_the_tile_fail(device):
    def run(x, weight, backend):
        problem = tiles.Problem(2, 16, 8, 1, x.dtype, True, -1)
        return linear(x, weight, backend=backend) * tiles.choose_tile(problem).block_n

    with pytest.raises(AssertionError, match="under Tile"):
        tune_matmul.tune([replace(SMALL, run=run)], device, rounds=1)
