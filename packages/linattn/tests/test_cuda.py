"""What the CUDA backend does its own way: padded heads, persistent CTAs and run-time types."""

import math
import random
from itertools import accumulate, pairwise

import pytest
import torch

from samebits.core import BackendError, trace, use_backend
from samebits.core.testing import assert_same_bits, normal
from samebits.linattn import gdn
from samebits.linattn.samples import TOKEN_INPUTS, cache_for, sample, tokens_of

pytestmark = pytest.mark.gpu

LIMIT = {torch.bfloat16: 2**-7, torch.float16: 2**-10}  # as in test_values.py
SHAPES = [
    ((128, 128), torch.bfloat16),
    ((128, 128), torch.float16),
    ((64, 64), torch.bfloat16),
    ((72, 40), torch.float16),
    ((24, 120), torch.bfloat16),
]


@pytest.fixture(autouse=True)
def on_cuda():
    with use_backend("cuda"):
        yield


def assert_served_as_trained(run, rule, inputs, cuts):
    whole = run.forward(rule, inputs, output_final_state=True)
    cache = cache_for(rule, len(inputs["q"]), inputs)
    pieces = [tokens_of(inputs, (slice(None), slice(*span))) for span in pairwise(cuts)]
    outputs = [run.forward(rule, piece, cache=cache).output for piece in pieces]
    assert_same_bits((torch.cat(outputs, 1), cache.read()), whole[:2])


@pytest.mark.sanitize
@pytest.mark.parametrize(("dims", "dtype"), SHAPES, ids=str)
def test_cuda_head_sizes_are_accurate_and_split_proof(rule, dims, dtype, run):
    inputs = sample(rule, (1, 131), heads=(2, 4), dims=dims, dtype=dtype, states=True)
    run.assert_close(run.both(rule, inputs), run.exact(inputs), LIMIT[dtype])
    inputs = run.moved(sample(rule, (1, 131), heads=(2, 4), dims=dims, dtype=dtype, fused=True))
    inputs["g"][:, 20], inputs["g"][:, 63], inputs["v"][:, :3] = 28.0, math.inf, -0.0
    assert_served_as_trained(run, rule, inputs, (0, 1, 17, 18, 63, 64, 65, 130, 131))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_cuda_reads_gates_and_parameters_of_any_type(rule, dtype, run):
    inputs = run.moved(sample(rule, (2, 70), heads=(1, 3), fused=True))
    names = [name for name in ("g", "beta", "b", "w", "A_log", "dt_bias") if name in inputs]
    inputs |= {name: inputs[name].to(dtype) for name in names}
    expected = run.both(rule, inputs | {name: inputs[name].float() for name in names})
    expected |= {name: expected[name].to(dtype) for name in names}
    assert_same_bits(run.both(rule, inputs), expected)
    assert_served_as_trained(run, rule, inputs, (0, 5, 6, 69, 70))


def test_cuda_bits_do_not_depend_on_how_ctas_share_the_work(rule, run):
    """Alone, a head is split over two CTAs. Among short ones, it shares a CTA with others."""
    lengths = [random.Random(number).choice([0, 1, 30, 64, 65, 200]) for number in range(40)]
    lengths[7] = 600
    inputs = sample(rule, lengths, heads=(4, 8), dims=(128, 128), fused=True, states=True)
    upstream = [normal(inputs[name].shape, 1) for name in ("v", "initial_state")]
    packed = run.both(rule, inputs, upstream)
    for number, span in list(enumerate(pairwise([0, *accumulate(lengths)])))[7::4]:
        rows, state = (slice(None), slice(*span)), (number, None)
        own = tokens_of(inputs, rows) | {"cu_seqlens": None}
        own["initial_state"] = inputs["initial_state"][state]
        results = run.both(rule, own, [upstream[0][rows], upstream[1][state]])
        for name in results.keys() - {"A_log", "dt_bias"}:
            part = packed[name][state if "state" in name else rows]
            assert_same_bits(part, results[name], label=name)


def test_cuda_decodes_a_batch_at_every_position_of_a_chunk(rule, run):
    count, steps = 66, 3
    inputs = sample(rule, (1, count + steps), heads=(4, 8), dims=(128, 128), fused=True)
    inputs = run.moved(inputs)
    whole, cache = run.forward(rule, inputs).output[0], cache_for(rule, count, inputs)
    starts = torch.arange(count, device=run.device)
    prefixes = torch.cat([starts[:length] for length in range(count)])
    offsets = torch.tensor([0, *accumulate(range(count))])
    run.forward(rule, tokens_of(inputs, (0, prefixes)), cu_seqlens=offsets, cache=cache)
    for step in range(steps):
        at = starts[:, None] + step
        output = run.forward(rule, tokens_of(inputs, (0, at)), cache=cache).output
        assert_same_bits(output, whole[at])


@pytest.mark.sanitize
def test_cuda_caches_rows_with_the_options_of_their_own_call(rule, run):
    """A weight update between two calls must not rewrite the open chunk."""
    inputs = run.moved(sample(rule, (1, 9), fused=True))
    cache = cache_for(rule, 1, inputs)
    state = run.forward(rule, inputs, cache=cache, output_final_state=True).final_state
    nothing = {name: x[:, :0] for name, x in inputs.items() if name in TOKEN_INPUTS}
    changed = inputs | nothing | {"A_log": inputs["A_log"] + 1}
    assert_same_bits(run.forward(rule, changed, cache=cache, output_final_state=True)[1], state)


@pytest.mark.parametrize("dims", [(256, 128), (96, 192), (36, 64)], ids=str)
def test_cuda_leaves_other_head_sizes_to_triton(dims, run):
    inputs = run.moved(sample("gdn", (1, 2), dims=dims))
    with pytest.raises(BackendError, match="multiples of 8 and at most 128"):
        gdn(**inputs)
    with use_backend(None):
        assert cache_for("gdn", 1, inputs).backend == "triton"


def test_cuda_is_the_default_for_models_head_sizes(run):
    with use_backend(None), trace() as records:
        gdn(**run.moved(sample("gdn", (1, 2), dims=(128, 128))))
    assert [record.backend for record in records] == ["cuda"]


@pytest.mark.sanitize
@pytest.mark.parametrize("count", [1, 5, 128, 129])
def test_cuda_counts_and_appends_a_token_once_for_any_number_of_sequences(count, run):
    """One head adds the token to a slot's length, and races the other's read of it."""
    inputs = run.moved(sample("gdn", (count, 65), heads=(1, 2), dims=(8, 128), fused=True))
    whole, cache = gdn(**inputs).output, cache_for("gdn", count, inputs)
    slots = torch.arange(count, device=run.device).flip(0)
    slots[1:2] = -1
    for start, stop in pairwise((0, 61, 62, 63, 64, 65)):
        piece = tokens_of(inputs, (slice(None), slice(start, stop)))
        output = gdn(**piece, cache=cache, slots=slots).output
        assert_same_bits(output[slots >= 0], whole[slots >= 0, start:stop])
        assert cache.lengths.tolist() == [stop * (slot >= 0) for slot in slots.flip(0).tolist()]
