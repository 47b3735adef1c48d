"""The right answers: against float64, and for the inputs that break other kernels."""

import math
from dataclasses import replace

import pytest
import torch

from samebits.core.check import error_against
from samebits.core.testing import assert_same_bits, integers, normal
from samebits.logprob import log_softmax, oracle, selected_logprob, steps, token_stats

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def fields(stats):
    return stats.logprob, stats.entropy, stats.logsumexp, stats.sum_p_squared


def gradient(logits, *outputs):
    return torch.autograd.grad(sum(output.sum() for output in outputs), logits)[0]


@pytest.mark.parametrize("temperature", [1.0, 0.7, 1.9])
@pytest.mark.parametrize("std", [0.01, 1.0, 3.0])
def test_error_on_a_full_vocabulary(std, temperature, device):
    logits = (normal((2, 151936), 1, std=std) + 9.0).to(device)
    targets = integers((2, 500), 2, high=151936).to(device)
    ours = fields(token_stats(logits, targets, temperature=temperature))
    exact = oracle.token_stats(logits.double(), targets, temperature=temperature)
    assert max(error_against(a, b, "absolute") for a, b in zip(ours, exact, strict=True)) <= 4e-6


@pytest.mark.parametrize(("temperature", "ordinary"), [(1.0, 32), (0.7, 16), (1.3, 16)])
def test_error_of_whole_rows_with_a_wide_range(temperature, ordinary, device):
    logits = normal((40, 5000), 11, std=12.0).to(device)
    exact = oracle.log_softmax(logits.double(), temperature=temperature)
    error = (log_softmax(logits, temperature=temperature) - exact).abs()
    assert (error <= torch.where(exact >= -ordinary, 4e-6, 3e-7 * -exact)).all()


def nearly_certain_rows(miss):
    """Token 0 has probability 1 - miss. The rest lies in other groups, in token 0's group, on one
    neighbour, on six that each meet token 0 in an addition of their own, or everywhere."""
    rivals = [range(32, 100), range(1, 32), [1], [1, 2, 4, 8, 16, 24], range(1, 100)]
    logits = torch.full((len(rivals), 100), -math.inf, dtype=torch.float64)
    for row, columns in zip(logits, rivals, strict=True):
        row[list(columns)] = math.log(miss / (1 - miss) / len(columns))
    logits[:, 0] = 0.0
    return logits.float()


@pytest.mark.parametrize("miss", [1e-8, 3.5e-7, 1e-6, 4e-5, 1e-3])
def test_error_of_a_nearly_certain_token(miss, backend, device):
    rows = nearly_certain_rows(miss)
    logits = torch.cat([rows, rows + 17.3]).to(device).requires_grad_()
    logprob = selected_logprob(logits, torch.zeros(len(logits), dtype=torch.int64, device=device))
    grad = gradient(logits, logprob)
    others = logits.detach().double().softmax(1)[:, 1:]
    assert (logprob - torch.log1p(-others.sum(1))).abs().max() <= 4e-7
    assert (grad[:, 0] - others.sum(1)).abs().max() <= 4e-7
    assert ((grad[:, 1:] + others).abs() <= 1e-5 * others).all()


def test_error_of_soft_capping(device):
    logits = torch.linspace(-400, 400, 40001, device=device)[None]
    exact = oracle.log_softmax(logits.double(), softcap=30.0)
    assert error_against(log_softmax(logits, softcap=30.0), exact, "absolute") <= 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_function_and_the_float32_copy_agree(dtype, backend, device):
    logits = normal((3, 1100), 3, std=4.0, dtype=dtype).to(device).requires_grad_()
    targets = integers((3, 1), 4, high=1100).to(device)
    results = [
        selected_logprob(logits, targets, temperature=0.7),
        token_stats(logits, targets, temperature=0.7).logprob,
        log_softmax(logits, temperature=0.7).gather(1, targets),
        selected_logprob(logits, targets[:, 0].short(), temperature=0.7)[:, None],
        selected_logprob(logits, targets, temperature=torch.full((3,), 0.7, device=device)),
        selected_logprob(logits.float(), targets, temperature=0.7),
    ]
    first = (results[0], gradient(logits, results[0]))
    for other in results[1:]:
        assert_same_bits((other, gradient(logits, other)), first)


def test_one_unmasked_logit_among_100_000(backend, device):
    logits = torch.full((1, 100_000), -math.inf, device=device)
    logits[0, 50_001] = 3.3
    stats = token_stats(logits.requires_grad_(), torch.tensor([50_001], device=device))
    assert [value.item() for value in fields(stats)] == [0, 0, logits[0, 50_001].item(), 1]
    assert not gradient(logits, stats.logprob, stats.entropy, stats.sum_p_squared).any()


def test_a_certain_token_is_exact_for_every_finite_bfloat16(backend, device):
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = every[every.isfinite()][:: 2999 if (backend, device.type) == ("triton", "cpu") else 1]
    logits = torch.stack([values, torch.full_like(values, -math.inf)], 1).to(device)
    stats = token_stats(logits, torch.zeros(len(values), dtype=torch.int64, device=device))
    zeros = torch.zeros(len(values))
    assert_same_bits(fields(stats), (zeros, zeros, values.float() + 0.0, zeros + 1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_kinds_of_mask_act_as_absent_tokens(dtype, backend, device):
    kept = normal((1, 40), 5, dtype=dtype)
    rows = [
        torch.nn.functional.pad(kept, (0, 60), value=m) for m in (-math.inf, torch.finfo(dtype).min)
    ]
    logits = torch.cat(rows).to(device).requires_grad_()
    targets = torch.tensor([7, 7], device=device)
    stats = fields(token_stats(logits, targets, temperature=0.5))
    alone = fields(token_stats(logits[:, :40], targets, temperature=0.5))
    assert_same_bits(stats, alone)
    grad = gradient(logits, *stats)
    assert not grad[:, 40:].any()
    assert_same_bits(grad[:, :40], gradient(logits, *alone)[:, :40])


def test_a_mask_survives_soft_capping(backend, device):
    logits = torch.tensor([[0.0, -math.inf]], device=device)
    assert log_softmax(logits, softcap=5.0).tolist() == [[0.0, -math.inf]]


@pytest.mark.parametrize(
    ("row", "temperature", "expected"),
    [
        ([3e38, 3e38, -3e38], 1.0, [-math.log(2), -math.log(2), -math.inf]),
        ([3e38, -3e38], 4.0, [0.0, -1.5e38]),
        ([-3e38, -3e38], 1e-30, [-math.log(2)] * 2),
        ([3e38, 3e38 - 1e32], 1e30, [0.0, -101.412]),
        ([2.0**24, 2.0**24 + 2], 1.0, [-2.126928, -0.126928]),
        ([1e-45, -1e-45, -0.0], 1.0, [-math.log(3)] * 3),
    ],
)
def test_extreme_finite_logits(row, temperature, expected, backend, device):
    logits = torch.tensor([row], device=device, requires_grad=True)
    stats = token_stats(
        logits, torch.arange(len(row), device=device)[None], temperature=temperature
    )
    assert stats.logprob[0].tolist() == pytest.approx(expected, rel=1e-5)
    assert gradient(logits, stats.logprob[:, 0], stats.entropy).isfinite().all()


@pytest.mark.parametrize("centre", [2**22, -(2**22), 2**32, -(2**32), 2**26])
def test_groups_on_both_sides_of_a_threshold_share_one_sum(centre, backend, device):
    middle = torch.tensor(centre * math.log(2))
    steps = torch.arange(-3, 4, dtype=torch.int32).repeat_interleave(32)
    logits = (middle.view(torch.int32) + steps).view(torch.float32)[None].to(device)
    targets = logits.argmax(1)
    ours = token_stats(logits, targets)
    logprob, entropy, *_ = oracle.token_stats(logits.double(), targets)
    assert error_against(ours.logprob, logprob, "absolute") <= 4e-6
    assert error_against(ours.entropy, entropy, "absolute") <= 4e-6


def test_skipped_rows_give_zero_even_if_full_of_nan(backend, device):
    logits = torch.full((2, 70), math.nan, device=device, requires_grad=True)
    options = {
        "mask": torch.tensor([1, 0], device=device),
        "temperature": torch.zeros(2, device=device),
    }
    targets = torch.tensor([5, 999], device=device)
    stats = fields(token_stats(logits, targets, ignore_index=5, **options))
    assert_same_bits(stats, (torch.zeros(2),) * 4)
    assert_same_bits(gradient(logits, *stats), torch.zeros(2, 70))
    rows = log_softmax(logits, mask=torch.tensor(False, device=device), vocab_size=60)
    assert_same_bits((rows, gradient(logits, rows)), (torch.zeros(2, 70),) * 2)


def test_rows_without_a_distribution_are_nan(backend, device):
    logits = torch.tensor([[0, math.nan], [0, math.inf], [-math.inf] * 2, [0, 0]], device=device)
    stats = token_stats(logits, torch.zeros(4, dtype=torch.int64, device=device))
    assert_same_bits(stats.logprob, torch.tensor([math.nan] * 3 + [-math.log(2)]))
    assert_same_bits(stats.logsumexp, torch.tensor([math.nan] * 2 + [-math.inf, math.log(2)]))


def test_padding_is_never_read_and_gets_no_gradient(backend, device):
    logits = normal((2, 128), 6).to(device)
    logits[:, 101:] = math.nan
    rows = log_softmax(logits.requires_grad_(), vocab_size=101)
    assert_same_bits(rows[:, :101], log_softmax(logits[:, :101]))
    assert (rows[:, 101:] == -math.inf).all()
    assert_same_bits(gradient(logits, rows)[:, 101:], torch.zeros(2, 27))


def test_no_targets_still_give_statistics(backend, device):
    logits = torch.zeros(2, 8, device=device, requires_grad=True)
    stats = token_stats(logits, torch.empty(2, 0, dtype=torch.int64, device=device))
    assert stats.logprob.shape == (2, 0)
    assert stats.entropy.tolist() == pytest.approx([math.log(8)] * 2)
    assert gradient(logits, stats.logprob, stats.logsumexp).flatten().tolist() == pytest.approx(
        [1 / 8] * 16
    )


@pytest.mark.sanitize
def test_unvalidated_bad_values_turn_only_their_row_into_nan(backend, device, monkeypatch):
    if device.type == "cpu":  # where they would otherwise raise
        monkeypatch.setattr(
            steps.token_stats, "step", replace(steps.token_stats.step, check_values=None)
        )
    logits = normal((7, 50), 7).to(device).requires_grad_()
    targets = torch.tensor([[1, 2], [1, 48], [-1, 2], [2**40, 2], [1, 2], [1, 2], [1, 2]])
    temperature = torch.tensor([1, 1, 1, 1, 0, -1, math.nan], device=device)
    stats = fields(token_stats(logits, targets.to(device), temperature=temperature, vocab_size=48))
    for result in (*stats, gradient(logits, *stats)[:, :48]):
        assert result[0].isfinite().all()
        assert result[1:].isnan().all()


@pytest.mark.sanitize
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, :-1, 1:]], ids=["whole", "sliced"])
def test_inplace_backward_writes_the_same_gradient_over_the_logits(view, backend, device):
    source = normal((2, 3, 9000), 8, dtype=torch.bfloat16).to(device).requires_grad_()
    logits = view(source.clone())
    targets = integers(logits.shape[:-1], 9, high=8999).to(device)
    expected = gradient(logits, selected_logprob(logits, targets))
    loss = selected_logprob(logits, targets, inplace_backward=True).sum()
    (grad,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert grad.data_ptr() == logits.data_ptr()
    assert_same_bits(grad, expected)
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        loss.backward()


@pytest.mark.parametrize("view", [lambda x: x[:1].expand(4, 4), torch.t], ids=["expanded", "t"])
def test_inplace_backward_spares_a_view_that_cannot_hold_the_gradient(view, backend, device):
    source = normal((4, 4), 10).to(device).requires_grad_()
    targets = torch.arange(4, device=device)
    expected = gradient(source, selected_logprob(view(source), targets))
    grad = gradient(source, selected_logprob(view(source), targets, inplace_backward=True))
    assert_same_bits((grad, source), (expected, normal((4, 4), 10)))
