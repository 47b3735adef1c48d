"""`sample`'s kernels against the reference, over shapes, distributions and options."""

import importlib
import math

import pytest
import torch

from samebits.core.testing import assert_same_bits, integers, normal
from samebits.logprob import sample

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def wild_inputs(rows, width, dtype, seed, device):
    """Flat, peaked, tied, far from 0 and masked rows, each with options of its own."""
    seeds = iter(range(100 * seed, 100 * seed + 100))

    def each_row(*choices):
        return torch.tensor(choices)[integers((rows,), next(seeds), high=len(choices))].to(device)

    spread, centre = each_row(3.0, 3.0, 1.0, 0.01, 10.0, 100.0, 0.0), each_row(0, 0, -100, 20, 3e4)
    noise = torch.randn(
        rows, width, generator=torch.Generator(device).manual_seed(seed), device=device
    )
    logits = (noise * spread[:, None] + centre[:, None]).to(dtype)
    masked = normal((width,), seed).to(device) < each_row(-9.0, -9.0, 0.0, 2.0)[:, None]
    masks = each_row(-math.inf, torch.finfo(dtype).min).to(dtype)
    return {
        "logits": torch.where(masked, masks[:, None], logits),
        "seeds": integers((rows,), seed, high=2**63).to(device) - 2**62,
        "positions": each_row(0, 1, 2**40, -1),
        "temperature": each_row(0.0, 1.0, 0.7, 0.7, 1.3, 1e-3, 1e-12, 50.0, 1e30),
        "top_k": each_row(0, 0, -1, 1, 5, 50, 700, 6000),
        "top_p": each_row(1.0, 1.0, 0.9, 0.5, 0.0, 0.999, 0.9999999),
        "min_p": each_row(0.0, 0.0, 0.0, 0.05, 1.0, 1e-9, 0.999),
    }


def assert_matches_the_reference(inputs):
    assert_same_bits(sample(**inputs), sample(**inputs, backend="reference"))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("width", "dtype"), [*zip((1, 1001, 40), DTYPES, strict=True), (9000, torch.bfloat16)], ids=str
)
def test_wild_rows(width, dtype, kernels, device):
    assert_matches_the_reference(
        wild_inputs(5 if device.type == "cpu" else 24, width, dtype, width, device)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [32000, 50257, 151936, 262144])
def test_real_vocabularies(width, dtype, kernels, device):
    inputs = wild_inputs(200, width, dtype, width, device)
    assert_matches_the_reference(inputs)
    assert_matches_the_reference({name: x for name, x in inputs.items() if "_" not in name})


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"top_p": 0.5}, {"top_k": 5}], ids=str)
def test_the_largest_vocabulary_cannot_overflow_a_sum(options, kernels, device):
    logits = torch.full((2, 2**23), 15.49 * math.log(2), device=device)
    logits[1, ::2] -= 0.01
    inputs = {"logits": logits, "seeds": torch.arange(2, device=device), "positions": 0}
    assert_matches_the_reference(inputs | options)
    assert sample(**inputs | options).filtered_logprob[0].item() == pytest.approx(-23 * math.log(2))


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements(kernels, device):
    logits = torch.randn(150_000, 14_336, dtype=torch.bfloat16, device=device)
    seeds = torch.arange(150_000, device=device)
    whole = sample(logits, seeds=seeds, positions=0, top_k=20)
    last = sample(logits[-3:], seeds=seeds[-3:], positions=0, top_k=20)
    assert_same_bits([values[-3:] for values in vars(whole).values()], list(vars(last).values()))
    del logits
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_view_is_not_copied(kernels, device):
    logits = torch.randn(64, 2, 50304, dtype=torch.bfloat16, device=device)[:, -1, :50257]
    seeds = torch.arange(64, device=device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    sample(logits, seeds=seeds, positions=0, top_p=0.9)
    assert torch.cuda.max_memory_allocated(device) - before < logits.nbytes / 3


@pytest.mark.gpu
def test_new_sizes_and_options_compile_nothing(device, monkeypatch):
    def step(rows, width, **options):
        logits, seeds = torch.randn(rows, width, device=device), torch.arange(rows, device=device)
        sample(logits, seeds=seeds, positions=rows, backend="triton", **options)

    step(4, 64, top_k=3)
    compiled = []
    knobs = importlib.import_module("triton").knobs.runtime
    monkeypatch.setattr(knobs, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    step(1, 8192, top_k=1)
    step(17, 32000, top_p=torch.full((17,), 0.5, device=device), temperature=0.0)
    step(300, 8, min_p=0.1, temperature=torch.ones(300, device=device))
    assert compiled == []
