"""The CUDA scan for GDN's long sequences has the bits of the usual one."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from samebits.core import fast_path, use_backend
from samebits.core.testing import assert_same_bits
from samebits.linattn.samples import sample

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_cuda_as_with_many_heads(monkeypatch):
    monkeypatch.setattr("samebits.linattn.cuda.scans.has_few_long_heads", lambda call: False)
    fast_path.forget()
    with use_backend("cuda"):
        yield
    fast_path.forget()


def among_empty_sequences(inputs):
    """The same packed call, whose sequences are now short on average."""
    offsets, extra = inputs["cu_seqlens"], inputs["q"].shape[1] // 256 + 1
    states = inputs["initial_state"]
    return inputs | {
        "cu_seqlens": torch.cat([offsets, offsets[-1:].expand(extra)]),
        "initial_state": torch.cat([states, states[:1].expand(extra, -1, -1, -1)]),
    }


def assert_as_in_the_usual_scan(inputs, run):
    def results(call):
        found = run.both("gdn", call, [call["v"], call["initial_state"]])
        count = len(inputs["initial_state"])
        return {name: x[:count] if "state" in name else x for name, x in found.items()}

    assert_same_bits(results(inputs), results(among_empty_sequences(inputs)))


@pytest.mark.sanitize
@pytest.mark.parametrize("fused", [False, True])
def test_cuda_long_scan_in_a_small_call(fused, run):
    inputs = sample("gdn", [451], heads=(1, 2), dims=(128, 128), fused=fused, states=True)
    assert_as_in_the_usual_scan(inputs, run)


@pytest.mark.parametrize(
    ("heads", "dims", "dtype", "fused"),
    [
        ((9, 18), (128, 128), torch.bfloat16, True),  # two consumers a CTA
        ((2, 2), (128, 128), torch.float16, False),
        ((1, 3), (72, 40), torch.float16, True),
        ((1, 18), (24, 120), torch.bfloat16, False),
    ],
    ids=str,
)
def test_cuda_long_scan_of_any_shape(heads, dims, dtype, fused, run):
    lengths = [700, 0, 3, 64, 590]
    inputs = sample("gdn", lengths, heads=heads, dims=dims, dtype=dtype, fused=fused, states=True)
    inputs["cu_seqlens"][-1] -= 30
    assert_as_in_the_usual_scan(inputs, run)


@pytest.mark.parametrize("name", ["k", "v"])
def test_cuda_long_scan_keeps_the_tokens_before_an_overflow(name, run):
    inputs = sample("gdn", [451], dims=(128, 128), states=True)
    clean = run.forward("gdn", inputs).output
    inputs[name][:, 105, :, 3] = math.inf
    output = run.forward("gdn", inputs).output
    assert not output[:, 105].isfinite().all()
    assert_same_bits(output[:, :105], clean[:, :105])
    assert_same_bits(output, run.forward("gdn", among_empty_sequences(inputs)).output)


def test_cuda_long_scan_reads_no_row_past_a_sequence(run):
    inputs = sample("gdn", [300, 300], dims=(128, 128), states=True)
    clean = run.forward("gdn", inputs)
    for name in "qkv":
        inputs[name][:, 300:] = math.nan
    result = run.forward("gdn", inputs)
    assert_same_bits(result.output[:, :300], clean.output[:, :300])
    assert_same_bits(result.final_state[0], clean.final_state[0])


@pytest.mark.parametrize("few_heads", [False, True])
@pytest.mark.parametrize("layout", ["heads first", "one projection", "one key repeated"])
def test_cuda_long_scans_read_strided_inputs(layout, few_heads, run, monkeypatch):
    monkeypatch.setattr("samebits.linattn.cuda.scans.has_few_long_heads", lambda call: few_heads)
    inputs = run.moved(sample("gdn", (2, 300), heads=(2, 2), dims=(128, 128)))
    q, k, v = (inputs[name] for name in "qkv")
    if layout == "heads first":
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    elif layout == "one projection":
        q, k, v = torch.cat([q, k, v], 2).chunk(3, 2)
    else:
        k = k[:, :1].expand_as(k)
    views = {"q": q, "k": k, "v": v}
    copies = {name: x.contiguous() for name, x in views.items()}
    assert_same_bits(run.both("gdn", inputs | views), run.both("gdn", inputs | copies))


def test_cuda_takes_long_sequences_to_the_long_scan(run):
    inputs = sample("gdn", [451], states=True)
    for call, expected in ((inputs, True), (among_empty_sequences(inputs), False)):
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recorded:
            run.forward("gdn", call)
            torch.cuda.synchronize()
        assert any("long_scan_kernel" in event.name for event in recorded.events()) == expected
