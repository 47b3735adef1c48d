"""The tokens that `sample` draws follow the distribution, into its tails and under its filters."""

import math

import pytest
import torch

from samebits.core.testing import normal
from samebits.logprob import sample
from samebits.logprob.sampling import philox, reference

FILTERS = [
    {},
    {"top_k": 20},
    {"top_p": 0.9},
    {"min_p": 0.02},
    {"top_k": 30, "top_p": 0.95, "min_p": 0.01},
]


def probabilities(logits, temperature, top_k=None, top_p=1.0, min_p=0.0):
    """From the definitions, token by token: what is strictly likelier decides, so ties stay."""
    p = (logits.double() / temperature).softmax(0)
    ranked = p.sort().values
    likelier = len(p) - torch.searchsorted(ranked, p, right=True)
    p = p * (likelier < (top_k or len(p)))
    mass_of_likelier = torch.cat([p.new_zeros(1), ranked.flip(0).cumsum(0)])[likelier]
    p = p * (mass_of_likelier <= top_p * p.sum()) * (p >= min_p * p.max())
    return p / p.sum()


def p_value(counts, p):
    """Of Pearson's test. Cells are pooled, from the least likely, until each expects about 50."""
    assert counts[p == 0].sum() == 0
    expected, order = (p * counts.sum()).sort()
    cells = (expected.cumsum(0) // 50).long().unique(return_inverse=True)[1]
    seen, wanted = (cells.bincount(x.double()) for x in (counts[order], expected))
    chi_squared = ((seen - wanted).square() / wanted)[wanted > 0]
    return torch.special.gammaincc(p.new_tensor((len(chi_squared) - 1) / 2), chi_squared.sum() / 2)


def draws(logits, seeds, positions, **options):
    rows = logits.expand(len(seeds), -1)
    return sample(rows, seeds=seeds, positions=positions, **options).tokens


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_frequencies(options, device):
    logits, count = normal((90,), 1, std=1.5).to(device), 20_000
    steps = torch.arange(count, device=device)
    tokens = draws(logits, steps // 100, steps % 100, temperature=0.8, **options)
    counts = tokens.bincount(minlength=90)
    assert p_value(counts, probabilities(logits, 0.8, **options)) > 1e-3
    warmer = (logits.double() / 0.9).softmax(0) * (probabilities(logits, 0.8, **options) > 0)
    assert p_value(counts, warmer / warmer.sum()) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_frequencies_over_a_real_vocabulary(options, kernels, device):
    logits = normal((151936,), 2, std=3.0, dtype=torch.bfloat16).to(device)
    seeds = torch.arange(2**13, device=device)
    tokens = torch.cat([draws(logits, seeds, step, **options) for step in range(32)])
    counts, p = tokens.bincount(minlength=len(logits)), probabilities(logits, 1.0, **options)
    assert p_value(counts, p) > 1e-3
    tail = p < 1e-7
    expected = p[tail].sum() * len(tokens)
    assert (counts[tail].sum() - expected).abs() <= 4 * expected.sqrt()


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_neighbouring_draws_are_independent(varied, device):
    steps, same = torch.arange(20_000, device=device), torch.full((20_000,), 7, device=device)
    seeds, positions = (steps, same) if varied == "seeds" else (same, steps)
    logits = torch.full((128,), -math.inf, device=device)
    logits[::16] = 0.0
    first, second = (draws(logits, seeds, positions) // 16).view(-1, 2).T
    uniform = torch.full((64,), 1 / 64, dtype=torch.float64, device=device)
    assert p_value((first * 8 + second).bincount(minlength=64), uniform) > 1e-3


def test_philox_has_its_published_answers():
    for counter, key, answer in [
        ((0,) * 4, (0,) * 2, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ]:
        assert tuple(map(int, philox.philox(torch.tensor(counter), torch.tensor(key)))) == answer


def rare_tokens(p):
    """Tokens 5, 45 and 70 have the probability p: in the first, the likely and the last group."""
    logits = torch.full((96,), -math.inf)
    logits[40], logits[[5, 45, 70]] = 0.0, math.log(p)
    return logits


def test_a_token_of_probability_1e_9_is_drawn_when_its_turn_comes(backend, device):
    # Under seed 0, these positions have a random number that near to 0 or 1.
    positions, tokens = zip(
        (826190408, 5),  # the first is between 4e-10 and 7e-10
        (900933047, 40),  # between 1.1e-9 and 1.4e-9
        (410702502, 70),  # within 5e-10 of 1
        (2024541361, 45),  # the second is within 3e-10 of 1
        (1164100146, 40),  # between 1.1e-9 and 1.4e-9 below 1
        strict=True,
    )
    positions, logits = torch.tensor(positions, device=device), rare_tokens(1e-9).to(device)
    assert draws(logits, positions * 0, positions).tolist() == list(tokens)
    assert draws(logits, positions * 0, positions, min_p=1e-8).tolist() == [40] * 5


def token_at(monkeypatch, logits, first, second, **options):
    numbers = torch.tensor([[first], [second]], dtype=torch.float64)
    monkeypatch.setattr(reference, "uniforms", lambda *_: tuple(numbers))
    return draws(logits, torch.tensor([0]), 0, **options).item()


@pytest.mark.parametrize(("p", "error"), [(1e-6, 1e-5), (1e-9, 2e-3), (1e-11, 0.2)])
def test_a_rare_token_has_its_share_of_the_random_numbers(p, error, monkeypatch):
    logits = rare_tokens(p)
    for share, drawn in ((p * (1 - error), [5, 45, 70]), (p * (1 + error), [40] * 3)):
        numbers = ((share, 0.5), (0.5, 1 - share), (1 - share, 0.5))
        assert [token_at(monkeypatch, logits, *pair) for pair in numbers] == drawn


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min, None])
def test_the_extreme_random_numbers_draw_no_masked_token(mask, monkeypatch):
    logits = torch.full((200,), -1.0 if mask is None else mask)
    logits[[33, 40, 130, 150]] = 0.0
    options = {"top_k": 4} if mask is None else {}
    ends = (0.0, 1 - 2.0**-53)
    drawn = [token_at(monkeypatch, logits, a, b, **options) for a in ends for b in ends]
    assert drawn == [33, 40, 130, 150]
