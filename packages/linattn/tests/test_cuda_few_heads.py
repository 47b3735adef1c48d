"""The CUDA scan for few heads has the bits of the usual one."""

import math
from itertools import pairwise

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from samebits.core import fast_path, use_backend
from samebits.core.testing import assert_same_bits
from samebits.linattn.samples import cache_for, sample, tokens_of

pytestmark = pytest.mark.gpu

SCANS = "samebits.linattn.cuda.scans"


@pytest.fixture(autouse=True)
def on_cuda():
    with use_backend("cuda"):
        yield


@pytest.fixture
def assert_scans_agree(monkeypatch):
    """Runs a function with each scan, whatever the shapes of its calls."""

    def with_scan(few_heads, function):
        monkeypatch.setattr(f"{SCANS}.has_few_long_heads", lambda call: few_heads)
        fast_path.forget()
        return function()

    yield lambda function: assert_same_bits(with_scan(True, function), with_scan(False, function))
    fast_path.forget()


@pytest.mark.sanitize
@pytest.mark.parametrize("fused", [False, True])
def test_cuda_few_heads_in_a_small_call(rule, fused, run, assert_scans_agree):
    inputs = sample(rule, (1, 323), heads=(1, 2), dims=(128, 128), fused=fused, states=True)
    assert_scans_agree(lambda: run.both(rule, inputs))


@pytest.mark.parametrize("save_states", [False, True])
@pytest.mark.parametrize(
    ("lengths", "dims", "dtype", "fused"),
    [
        ((2, 1100), (128, 128), torch.float16, False),
        ((3, 64), (64, 64), torch.bfloat16, True),
        ([700, 0, 3, 64, 1290], (72, 40), torch.float16, True),
        ([1, 129] * 16, (24, 120), torch.bfloat16, False),
    ],
    ids=["batch", "one chunk", "ragged", "32 sequences"],
)
def test_cuda_few_heads_of_any_shape(
    rule, lengths, dims, dtype, fused, save_states, run, assert_scans_agree
):
    heads = (1, 1) if len(lengths) == 32 else (1, 3)
    inputs = sample(rule, lengths, heads=heads, dims=dims, dtype=dtype, fused=fused, states=True)
    assert_scans_agree(lambda: run.both(rule, inputs, save_states=save_states))
    assert_scans_agree(lambda: tuple(run.forward(rule, inputs, checkpoint_every=128).checkpoints))


@pytest.mark.parametrize("offsets", [[0, 200, 270], [0, 200, 100]], ids=["padded", "malformed"])
def test_cuda_few_heads_fill_what_no_sequence_covers(rule, offsets, run, assert_scans_agree):
    inputs = sample(rule, [200, 100], heads=(1, 2), dims=(128, 128), states=True)
    inputs["cu_seqlens"] = torch.tensor(offsets, device=run.device)
    assert_scans_agree(lambda: run.forward(rule, inputs)[:2])


def test_cuda_few_heads_keep_an_overflow_from_earlier_tokens(rule, run, assert_scans_agree):
    inputs = sample(rule, (1, 200), dims=(128, 128))
    inputs["v"][:, 105, :, 3] = math.inf

    def output():
        result = run.forward(rule, inputs).output
        assert result[:, :105].isfinite().all()
        assert not result[:, 105:, :, 3].isfinite().any()
        return result

    assert_scans_agree(output)


@pytest.mark.sanitize
@pytest.mark.parametrize("fused", [False, True])
def test_cuda_few_heads_continue_a_cache(rule, fused, run, assert_scans_agree):
    inputs = run.moved(sample(rule, (3, 330), heads=(1, 2), dims=(128, 128), fused=fused))
    slots = torch.tensor([2, -1, 0], device=run.device)

    def served():
        cache = cache_for(rule, 3, inputs)
        spans = pairwise((0, 50, 178, 256, 330))  # 128 tokens then touch three chunks
        pieces = [tokens_of(inputs, (slice(None), slice(*span))) for span in spans]
        outputs = [run.forward(rule, piece, cache=cache, slots=slots).output for piece in pieces]
        return torch.cat(outputs, 1), cache.read()

    assert_scans_agree(served)


def test_cuda_takes_one_long_sequence_to_the_scan_for_few_heads(rule, run):
    """With more chunks than producers, by the fast path too, and in a CUDA graph."""
    piece = run.moved(sample(rule, (1, 500), heads=(2, 8), dims=(128, 128)))
    inputs = {name: torch.cat([x] * 16, 1) for name, x in piece.items()}
    many = {name: x.expand(9, *x.shape[1:]) for name, x in inputs.items()}
    expected = run.forward(rule, many).output[:1]
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recorded:
        outputs = [run.forward(rule, inputs).output for _ in range(4)]
        torch.cuda.synchronize()
    assert any("prepared_scan_kernel" in event.name for event in recorded.events())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs.append(run.forward(rule, inputs).output)
    for _ in range(2):
        outputs[-1].zero_()
        graph.replay()
    assert_same_bits(outputs, [expected] * len(outputs))
