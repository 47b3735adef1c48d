"""What only a GPU shows: graphs, huge offsets, and models' sizes."""

from functools import partial

import pytest
import torch

from samebits.core.testing import assert_same_bits
from samebits.linattn import gdn
from samebits.linattn.samples import FUNCTIONS, TOKEN_INPUTS, cache_for, sample, tokens_of

pytestmark = pytest.mark.gpu


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def test_1000_replays_of_decode_from_the_first_step(rule, kernels, run):
    inputs = run.moved(sample(rule, (2, 1000), fused=True))
    whole = FUNCTIONS[rule](**inputs).output
    cache, slots = cache_for(rule, 3, inputs), torch.tensor([2, 0], device=run.device)
    at, outputs = torch.zeros(1, dtype=torch.int64, device=run.device), torch.zeros_like(whole)

    def step():
        tokens = {n: x.index_select(1, at) for n, x in inputs.items() if n in TOKEN_INPUTS}
        outputs.index_copy_(
            1, at, FUNCTIONS[rule](**inputs | tokens, cache=cache, slots=slots).output
        )
        at.add_(1)

    graph, _ = captured(step)
    for _ in range(1000):
        graph.replay()
    assert_same_bits(outputs, whole)


def test_several_graphs_in_turn_with_new_offsets_and_slots(kernels, run):
    inputs = run.moved(sample("gdn", (1, 240)))
    whole, cache = gdn(**inputs).output, cache_for("gdn", 2, inputs)
    offsets = torch.zeros(3, dtype=torch.int32, device=run.device)
    slots = torch.tensor([-1, -1], device=run.device)
    graphs = {}
    for room in (1, 8, 80):
        static = {name: torch.zeros_like(x[:, :room]) for name, x in inputs.items()}
        call = partial(gdn, **static, cu_seqlens=offsets, cache=cache, slots=slots)
        graphs[room] = (static, *captured(call))
    done = 0
    for turn, (room, count) in enumerate([(80, 61), (1, 1), (8, 5), (1, 1), (80, 80), (8, 8)]):
        static, graph, result = graphs[room]
        offsets.copy_(torch.tensor([0, 0, count] if turn % 2 else [0, count, count]))
        slots.copy_(torch.tensor([-1, 1] if turn % 2 else [1, 0]))
        for name, x in inputs.items():
            static[name][:, :count] = x[:, done : done + count]
        graph.replay()
        assert_same_bits(result.output[:, :count], whole[:, done : done + count])
        assert not result.output[:, count:].any()
        done += count


def test_a_full_gpu_repeats_its_bits_and_matches_a_head_alone(rule, kernels, run):
    """A race shows only when programs compete."""
    inputs = run.moved(sample(rule, (1, 448), dims=(128, 128), states=True))
    upstream = [torch.randn_like(inputs[name]) for name in ("v", "initial_state")]
    expected = run.both(rule, inputs, upstream)
    run.assert_close(run.both(rule, inputs), run.exact(inputs), 2**-7)

    def repeated(name, x):
        if not torch.is_tensor(x):
            return x
        return x.repeat(12, *((32, 1, 1) if "state" in name else (1, 32, 1)[: x.ndim - 1]))

    many = {name: repeated(name, x) for name, x in inputs.items()}
    upstream = [repeated("v", upstream[0]), repeated("state", upstream[1])]
    for _ in range(3):
        results = run.both(rule, many, upstream)
        assert_same_bits(results, {name: repeated(name, x) for name, x in expected.items()})


def test_offsets_past_2_to_the_31(kernels, run):
    """In a cache's states, and in a view's strides."""
    inputs = run.moved(sample("gdn", (2, 66), heads=(1, 32), dims=(128, 128), fused=True))
    expected = gdn(**inputs, output_final_state=True)
    cache = cache_for("gdn", 4098, inputs)
    for cut in (slice(65), slice(65, 66)):
        output = gdn(
            **tokens_of(inputs, (slice(None), cut)), cache=cache, slots=[4097, 4096]
        ).output
        assert_same_bits(output, expected.output[:, cut])
    assert_same_bits(cache.read([4097, 4096]), expected.final_state)
    del cache
    torch.cuda.empty_cache()
    room = inputs["v"].new_empty(2**31 + inputs["v"].numel())
    far = room.as_strided(inputs["v"].shape, (2**31, *inputs["v"].stride()[1:])).copy_(inputs["v"])
    assert_same_bits(run.both("gdn", inputs, v=far), run.both("gdn", inputs))
    del room, far
    torch.cuda.empty_cache()


def test_160000_tokens_take_linear_memory_and_end_as_they_would_from_a_state(kernels, run):
    piece = run.moved(sample("gdn", (1, 16000), dims=(128, 128)))
    peaks = []
    for repeats in (1, 10):
        inputs = {name: torch.cat([x] * repeats, 1) for name, x in piece.items()}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        output = run.both("gdn", inputs, [inputs["v"]])["output"]
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= 10.5 * peaks[0]
    state = gdn(**tokens_of(inputs, (slice(None), slice(144000))), output_final_state=True)[1]
    assert_same_bits(gdn(**piece, initial_state=state).output, output[:, 144000:])
