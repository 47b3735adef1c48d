"""The kernels against the CPU reference, over shapes, strides, options and splits of a row."""

import importlib
import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samebits.core import fast_path, use_backend
from samebits.core.suite import Case
from samebits.core.testing import assert_same_bits, integers, normal
from samebits.logprob import log_softmax, logprob_and_entropy, selected_logprob, token_stats

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
QWEN = 151936


def assert_matches_the_cpu_reference(run, inputs, device, view=lambda logits: logits):
    case = Case("drawn", run, lambda: inputs, differentiable=("logits",))
    ours = case.inputs_on(device)
    ours["logits"] = view(ours["logits"].detach()).requires_grad_()
    results = case.evaluate(ours)
    with use_backend("reference"):
        assert_same_bits(results, case.evaluate(case.inputs_on(torch.device("cpu"))))


def wild_logits(shape, seed, dtype, spread):
    """Groups at very different heights, so that bins are dropped, among both kinds of mask."""
    heights = normal((*shape[:-1], -(-shape[-1] // 32)), seed, std=spread)
    logits = normal(shape, seed + 1, std=2.0) + heights.repeat_interleave(32, -1)[..., : shape[-1]]
    limits = torch.finfo(dtype)
    logits = logits.clamp(limits.min, limits.max).to(dtype)
    kind = integers(shape, seed + 2, high=300)
    return logits.masked_fill(kind == 1, -math.inf).masked_fill(kind == 2, limits.min)


@st.composite
def calls(draw):
    rows = tuple(draw(st.lists(st.integers(1, 2), max_size=4)))
    width = draw(st.sampled_from([1, 31, 32, 33, 256, 1000]) | st.integers(1, 9000))
    seed = draw(st.integers(0, 2**20))
    spread = draw(st.sampled_from([0.0, 3.0, 25.0, 1e7, 1e30]))
    inputs = {"logits": wild_logits((*rows, width), seed, draw(st.sampled_from(DTYPES)), spread)}
    inputs["temperature"] = draw(st.sampled_from([1.0, 0.37, normal(rows, seed).abs() + 0.1]))
    inputs["softcap"] = draw(st.sampled_from([None, None, 20.0]))
    inputs["vocab_size"] = draw(st.just(width) | st.integers(1, width))
    inputs["mask"] = draw(st.sampled_from([None, integers(rows, seed, high=4) > 0]))
    run = draw(st.sampled_from([selected_logprob, token_stats, logprob_and_entropy, log_softmax]))
    if run is not log_softmax:
        shape = rows + draw(st.sampled_from([(), (), (3,), (35,)]))
        inputs["targets"] = integers(shape, seed, high=inputs["vocab_size"] + 1) - 1
        inputs["ignore_index"] = -1
    return run, inputs


@pytest.mark.sanitize
@given(call=calls(), offset=st.integers(0, 8), gap=st.sampled_from([0, 1, 8]))
def test_any_call_on_any_view(call, offset, gap, kernels, device):
    def view(logits):
        room = logits.new_full([size + gap for size in logits.shape], math.nan)
        room = torch.cat([room.new_zeros(offset), room.flatten()])[offset:].view(room.shape)
        return room[tuple(slice(gap, None) for _ in logits.shape)].copy_(logits)

    assert_matches_the_cpu_reference(*call, device, view)


@contextmanager
def split(backend, blocks, warps):
    if backend == "cuda":
        module = importlib.import_module("samebits.logprob.cuda")
        blocks = min(blocks, module._C.max_blocks_per_row(0))
        patch = mock.patch.object(module, "launch_shape", return_value=(32 * warps, blocks))
    else:
        module = importlib.import_module("samebits.logprob.triton.forward")
        patch = mock.patch.object(module, "split_count", return_value=blocks)
    fast_path.forget()
    with patch as chosen:
        yield
    assert chosen.called


@pytest.mark.sanitize
@given(
    width=st.integers(4000, 30000),
    blocks=st.integers(1, 8),
    warps=st.integers(1, 12),
    spread=st.sampled_from([0.0, 4.0, 12.0, 40.0]),
    seed=st.integers(0, 2**20),
)
def test_any_split_of_a_row(width, blocks, warps, spread, seed, kernels, device):
    logits = wild_logits((1, width), seed, torch.bfloat16, spread)
    with split(kernels, blocks, warps):
        inputs = {"logits": logits, "targets": logits.argmax(1)}
        assert_matches_the_cpu_reference(token_stats, inputs, device)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("width", [3, 1023, 1024, 1027, 1031, 2056, 3079])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_alignment_at_the_ends_of_a_warp_s_step(dtype, width, kernels, device):
    def view(logits):  # an odd stride gives each row another alignment
        return logits.new_full((8, (width + 8) | 1), math.nan)[:, :width].copy_(logits)

    logits = normal((8, width), width, std=3.0).to(dtype)
    inputs = {"logits": logits, "targets": integers((8,), 1, high=width)}
    with split(kernels, blocks=1, warps=2):
        assert_matches_the_cpu_reference(token_stats, inputs, device, view)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("run", [selected_logprob, token_stats, logprob_and_entropy])
def test_maxima_that_move_between_a_warp_s_steps(run, dtype, blocks, kernels, device):
    """Ramps cross every bin's edge, and in float32 the size from which exponents count as large."""
    width, ln2 = 20_000, math.log(2)
    ramps = [(0, 150), (150, 0), (-400, -300), (0, 0), (0, 0), (0, 0)]
    ramps += [(middle - 60, middle + 60) for middle in (2**21, -(2**21), 2**22, -(2**22))]
    logits = torch.stack([torch.linspace(*ends, width) * ln2 for ends in ramps])
    logits = (logits + normal(logits.shape, 0)).to(dtype)
    logits[3, :15_000], logits[4, 15_000] = -math.inf, math.nan
    targets = torch.full((len(ramps),), width - 1)
    targets[5] = -100
    with split(kernels, blocks, warps=2):
        inputs = {"logits": logits, "targets": targets}
        assert_matches_the_cpu_reference(run, inputs, device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "width"), [(1, QWEN), (8, QWEN), (70, QWEN), (600, QWEN), (600, 50257), (70_000, 40)]
)
@pytest.mark.parametrize("run", [selected_logprob, token_stats, logprob_and_entropy])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_real_sizes_match_the_reference(dtype, run, rows, width, kernels, device):
    torch.manual_seed(rows)
    inputs = {
        "logits": torch.randn(rows, width, device=device).mul(3).to(dtype).requires_grad_(),
        "targets": torch.randint(width, (rows,), device=device),
    }
    case = Case("real", run, dict, differentiable=("logits",))
    results = case.evaluate(inputs)
    with use_backend("reference"):
        assert_same_bits(results, case.evaluate(inputs))


@pytest.mark.gpu
def test_the_largest_vocabulary_cannot_overflow_a_bin(kernels, device):
    logits = torch.full((2, 2**23), 15.49 * math.log(2), device=device)
    logits[1] = 14.49 * math.log(2)
    stats = token_stats(logits, torch.tensor([0, 2**23 - 1], device=device))
    assert stats.logprob.tolist() == pytest.approx([-23 * math.log(2)] * 2, abs=4e-6)
    assert stats.entropy.tolist() == pytest.approx([23 * math.log(2)] * 2, abs=4e-6)
    assert stats.sum_p_squared.tolist() == pytest.approx([2.0**-23] * 2, rel=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("whole_rows", [False, True])
def test_more_than_two_to_the_31_elements(whole_rows, kernels, device):
    def results(logits, targets):
        scores = log_softmax(logits) if whole_rows else selected_logprob(logits, targets)
        (grad,) = torch.autograd.grad(scores, logits, scores.detach())
        return scores.detach()[-3:].clone(), grad[-3:].clone()

    logits = torch.randn(150_000, 14_336, dtype=torch.bfloat16, device=device).requires_grad_()
    targets = torch.randint(14_336, (150_000,), device=device)
    assert_same_bits(results(logits, targets), results(logits[-3:], targets[-3:]))
    del logits
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_view_is_not_copied_and_scratch_is_per_row(kernels, device):
    logits = torch.randn(4, 65, QWEN, dtype=torch.bfloat16, device=device).requires_grad_()[:, :-1]
    targets = torch.randint(QWEN, (4, 65), device=device)[:, 1:]
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    stats = token_stats(logits, targets, inplace_backward=True)
    torch.autograd.grad(stats.logprob.sum() + stats.entropy.sum(), logits)
    assert torch.cuda.max_memory_allocated(device) - before < 1024 * targets.numel()


@pytest.mark.gpu
def test_a_new_row_count_compiles_nothing(device, monkeypatch):
    def step(*rows):
        logits = torch.randn(*rows, 8192, device=device, requires_grad=True)[..., 1:, :]
        targets = torch.zeros(logits.shape[:-1], dtype=torch.int64, device=device)
        selected_logprob(logits, targets, backend="triton").sum().backward()

    step(4)
    compiled = []
    knobs = importlib.import_module("triton").knobs.runtime
    monkeypatch.setattr(knobs, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for rows in [(2,), (17,), (2000,), (3, 17), (16, 2), (2, 2, 5)]:
        step(*rows)
    assert compiled == []
