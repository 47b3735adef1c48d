import math

import pytest
import torch

from samebits.core.testing import Drift, drift_report, normal


def test_known_ratios():
    ratios = [1.0, 1.1, 1.25, 0.75]
    rollout = torch.full((4,), -2.0, dtype=torch.float64)
    training = rollout + torch.tensor(ratios, dtype=torch.float64).log()
    report = drift_report(rollout, training)
    assert (report.tokens, report.differing, report.clipped) == (4, 0.75, 0.5)
    assert report.largest == pytest.approx(-math.log(0.75))
    assert report.kl == pytest.approx(sum(r - 1 - math.log(r) for r in ratios) / 4)
    assert drift_report(rollout, training, clip=(0.2, 0.28)).clipped == 0.25
    assert drift_report(rollout, training, clip=(0.3, 0.05)).clipped == 0.5
    assert str(report) == (
        "75.00% of 4 log-probs differ, by at most 0.288; KL 0.0173; 50.00% clipped"
    )


def test_the_estimate_is_of_rollout_against_training():
    rollout, training = torch.tensor([0.75, 0.25]).log(), torch.tensor([0.4, 0.6]).log()
    sampled = [0, 0, 0, 1]
    exact = float((rollout.exp() * (rollout - training)).sum())
    assert drift_report(rollout[sampled], training[sampled]).kl == pytest.approx(exact, rel=1e-5)


def test_one_ulp_is_seen():
    rollout = torch.tensor([-1.0])
    report = drift_report(rollout, rollout.nextafter(torch.tensor(-2.0)))
    assert (report.differing, report.largest, report.clipped) == (1, 2**-23, 0)
    assert report.kl == pytest.approx(2**-47, rel=1e-6, abs=0)


def test_equal_values_agree_in_any_dtype():
    rollout = normal((3, 5), 0, dtype=torch.bfloat16)
    rollout[0, 0] = -math.inf
    assert drift_report(rollout, rollout.float().requires_grad_()) == Drift(15, 0, 0, 0, 0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_a_nan_shows_unless_masked(dtype):
    rollout, training = torch.tensor([[-1.0, -1.0]]), torch.tensor([[-1.0, math.nan]])
    report = drift_report(rollout, training)
    assert (report.differing, report.clipped) == (0.5, 0.5)
    assert math.isnan(report.largest)
    assert math.isnan(report.kl)
    mask = torch.tensor([[1, 0]], dtype=dtype)
    assert drift_report(rollout, training, mask=mask) == Drift(1, 0, 0, 0, 0)


def test_an_impossible_token_on_either_side():
    pair = torch.tensor(-1.0), torch.tensor(-math.inf)
    assert drift_report(*pair) == drift_report(*pair[::-1]) == Drift(1, 1, math.inf, math.inf, 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rollout": [0.0, 0.0]}, TypeError, "rollout must be a tensor"),
        ({"training": torch.zeros(2).long()}, TypeError, "training must have dtype"),
        ({"training": torch.zeros(1)}, ValueError, "training must have the shape of rollout"),
        ({"mask": torch.ones(1)}, ValueError, "mask must have the shape of rollout"),
        ({"mask": torch.zeros(2)}, ValueError, "mask leaves no token"),
        ({"clip": -0.1}, ValueError, "clip must be between"),
        ({"clip": (0.1, 0.2, 0.3)}, ValueError, "clip must be a number or a pair"),
    ],
)
def test_errors(changes, error, message):
    with pytest.raises(error, match=message):
        drift_report(**{"rollout": torch.zeros(2), "training": torch.zeros(2)} | changes)
