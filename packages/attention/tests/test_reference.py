"""The reference in float32 and at any head size, and its C++ loops against its PyTorch ones."""

import math
import time

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from samebits.attention import attention, oracle, paged_attention
from samebits.attention.reference import compiled
from samebits.attention.samples import in_pages, offsets
from samebits.core import use_backend
from samebits.core.testing import assert_same_bits, in_float64


def assert_loops_match_pytorch(function):
    assert compiled.KERNELS, "the package was built without a C++ compiler"
    results = []
    for chosen in ([], *([kernel] for kernel in compiled.KERNELS)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(compiled, "KERNELS", chosen)
            results.append(function())
    assert_same_bits(results[1:], results[:1] * len(compiled.KERNELS))


@pytest.fixture
def cpu(run):
    run.device = torch.device("cpu")
    return run


@given(
    queries=st.integers(1, 70),
    keys=st.integers(1, 200),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    size=st.sampled_from([1, 7, 16, 24]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
    mask=st.sampled_from([{}, {"causal": False}, {"window": 5}, {"window": 70}]),
    extras=st.sampled_from([{}, {"sinks": True}, {"softcap": 2.0}, {"scale": 30.0}]),
)
@example(queries=200, keys=900, heads=(2, 1), size=80, dtype=torch.float32, mask={}, extras={})
def test_any_call(cpu, queries, keys, heads, size, dtype, mask, extras):
    inputs = cpu.sample((1, queries), keys, heads=heads, size=size, dtype=dtype, **mask, **extras)
    inputs["dropped_keys"] = cpu.indices([queries * 7 % 100])
    assert_loops_match_pytorch(lambda: cpu.both(inputs))


@pytest.mark.parametrize("name", ["q", "k", "v", "upstream", "sinks"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38])
def test_special_values(name, value, cpu):
    options = {"window": 9, "sinks": True} | ({"softcap": 2.0} if value < 0 else {})
    inputs = cpu.sample((1, 40), 90, size=20, dtype=torch.float32, **options)
    tensors = inputs | {"upstream": cpu.upstream(inputs["q"])}
    tensors[name].view(-1)[-min(tensors[name].numel(), 450)] = value
    assert_loops_match_pytorch(lambda: cpu.both(inputs, tensors["upstream"]))


def test_pages(cpu):
    q, k, v = cpu.sample((2, 30), 100, size=8, dtype=torch.float32).values()
    cache = in_pages([k[0], k[1, :70]], [v[0], v[1, :70]])
    cache["block_table"][0, 5] = -1
    assert_loops_match_pytorch(lambda: paged_attention(q, **cache, window=40))


def test_threads_and_flushed_subnormals_change_nothing(cpu):
    inputs, usual = cpu.sample((2, 150), heads=(9, 3), dtype=torch.float32), torch.get_num_threads()
    inputs["v"][1] *= 1e-38
    expected = cpu.both(inputs)
    try:
        torch.set_num_threads(usual + 2)
        assert_same_bits(cpu.both(inputs), expected)
        torch.set_flush_denormal(True)
        result = attention(**inputs)
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(usual)
    assert_same_bits(result, expected["result"])


def test_in_float64_leaves_it_alone(cpu, monkeypatch):
    monkeypatch.setattr(compiled, "KERNELS", [])
    inputs = cpu.sample((1, 20), size=8, dtype=torch.float32, softcap=2.0)
    with in_float64():
        result = attention(**inputs)
    assert_same_bits(result, attention(**inputs))


@pytest.mark.gpu
def test_a_gpu_gives_the_bits_of_a_cpu(options, run):
    inputs = run.sample((1, 300), 400, size=20, dtype=torch.float32, **options)
    with use_backend("reference"):
        on_a_cpu = run.both({n: x.cpu() if torch.is_tensor(x) else x for n, x in inputs.items()})
        assert_same_bits(run.both(inputs), on_a_cpu)


@pytest.mark.parametrize("size", [5, 64, 320])
def test_float32_at_any_head_size(size, options, cpu):
    cpu.assert_as_accurate_as_sdpa(cpu.sample((1, 300), size=size, dtype=torch.float32, **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_128k_keys(dtype, cpu):
    cpu.assert_as_accurate_as_sdpa(cpu.sample((1, 4), 2**17, size=16, dtype=dtype))


def test_channels_of_unlike_sizes_keep_their_accuracy(cpu):
    inputs = cpu.sample((1, 100), dtype=torch.float32)
    factors = 2.0 ** torch.arange(-32, 32)
    scaled = {"q": inputs["q"] * factors, "k": inputs["k"] / factors, "v": inputs["v"] * factors}
    assert_same_bits(attention(**scaled), attention(**inputs) * factors)


def test_the_oracle_in_blocks(cpu, monkeypatch):
    inputs = cpu.sample((1, 30), 50, size=4, dtype=torch.float64, window=20, sinks=True)
    expected = cpu.both(inputs, function=oracle.attention)
    monkeypatch.setattr(oracle, "_MOST_SCORES", 700)
    torch.testing.assert_close(cpu.both(inputs, function=oracle.attention), expected)


def test_time_follows_the_tokens_and_the_window(cpu):
    def seconds(inputs):
        start = time.process_time()
        cpu.both(inputs, inputs["q"])
        return time.process_time() - start

    def least_seconds(rows, **options):
        inputs = cpu.sample((rows,), size=16, **options)
        return min(seconds(inputs) for _ in range(3))

    alone = least_seconds(3000, cu_seqlens=offsets([3000]))
    assert least_seconds(5000, cu_seqlens=offsets([3000, *[4] * 500])) < 4 * alone
    assert least_seconds(30_000, cu_seqlens=offsets([30_000]), window=32) < 10 * alone
