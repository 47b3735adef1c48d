"""CUDA's kernel for one token a sequence, against training and against the scan."""

import math
from itertools import accumulate

import pytest
import torch

from samebits.core import use_backend
from samebits.core.testing import assert_same_bits
from samebits.linattn.contract import CHUNK
from samebits.linattn.samples import TOKEN_INPUTS, cache_for, sample, tokens_of

from .test_overflow import FAULTS, with_one_nan

pytestmark = pytest.mark.gpu

FORMS = [
    {"heads": (2, 4), "dims": (128, 128), "fused": True},
    {"heads": (3, 3), "dims": (128, 128), "dtype": torch.float16},
    {"heads": (1, 3), "dims": (72, 40), "dtype": torch.float16, "fused": True},
    {"heads": (2, 6), "dims": (24, 120)},
    {"heads": (1, 1), "dims": (8, 8), "fused": True},
]


@pytest.fixture(autouse=True)
def on_cuda():
    with use_backend("cuda"):
        yield


def with_stale_nans(cache):
    """A new sequence's rows hold whatever the slot's last user left."""
    contents = cache.state_dict()
    for name, pool in contents.items():
        if name.startswith("held"):
            pool.fill_(math.nan)
    cache.load_state_dict(contents)
    return cache


def with_prefixes(run, rule, inputs, lengths):
    """A cache whose slot i has the first `lengths[i]` tokens of the one sequence in `inputs`."""
    cache = with_stale_nans(cache_for(rule, len(lengths), inputs))
    prefixes = torch.cat([torch.arange(length) for length in lengths])
    offsets = torch.tensor([0, *accumulate(lengths)])
    run.forward(rule, tokens_of(inputs, (0, prefixes)), cu_seqlens=offsets, cache=cache)
    return cache


def decoded(run, rule, inputs, cache):
    steps = [tokens_of(inputs, (slice(None), [at])) for at in range(inputs["q"].shape[1])]
    return torch.cat([run.forward(rule, step, cache=cache).output for step in steps], 1)


def contents_in_use(cache):
    contents = {name: x for name, x in cache.state_dict().items() if torch.is_tensor(x)}
    in_use = torch.arange(CHUNK, device=cache.device) < cache.lengths[:, None] % CHUNK
    return {name: x[in_use] if name.startswith("held") else x for name, x in contents.items()}


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_cuda_decode_alone_gives_trainings_outputs_and_state(rule, form, run):
    inputs = run.moved(sample(rule, (3, 2 * CHUNK + 5), **form))
    inputs["v"][:, :3], inputs["q"][:, 70] = -0.0, 0
    inputs["g"][:, 20] = math.inf if form.get("fused") else -math.inf
    whole = run.forward(rule, inputs, output_final_state=True)
    cache = with_stale_nans(cache_for(rule, 3, inputs))
    assert_same_bits((decoded(run, rule, inputs, cache), cache.read()), whole[:2])


@pytest.mark.sanitize
@pytest.mark.parametrize("form", [FORMS[0], FORMS[2]], ids=str)
def test_cuda_decode_leaves_the_cache_as_the_scan_does(rule, form, run):
    """Offsets send the same tokens to the scan. One slot is padding, and one is out of range."""
    lengths = [0, 7, 15, 32, 47, 62, 63, 64, 73, 5, 5]
    inputs = run.moved(sample(rule, (1, 76), **form))
    whole = run.forward(rule, inputs).output[0]
    cache, twin = (with_prefixes(run, rule, inputs, lengths) for _ in range(2))
    slots = torch.tensor([8, 7, 6, 5, 4, 3, 2, 1, 0, -1, len(lengths)], dtype=torch.int32)
    offsets = torch.arange(len(slots) + 1)
    for step in range(2):
        at = torch.tensor([*lengths[8::-1], 0, 0]) + step
        output = run.forward(rule, tokens_of(inputs, (0, at[:, None])), cache=cache, slots=slots)[0]
        packed = tokens_of(inputs, (0, at))
        scanned = run.forward(rule, packed, cu_seqlens=offsets, cache=twin, slots=slots).output
        assert_same_bits(output[:, 0], scanned)
        assert_same_bits(output[:9, 0], whole[at[:9]])
        assert_same_bits(contents_in_use(cache), contents_in_use(twin))


def test_cuda_decode_on_a_full_gpu_reads_views_of_one_projection(rule, run):
    """Qwen3.5's heads. The slots are at every row of a chunk, and a race needs competition."""
    count, steps = 2 * CHUNK, 3
    form = {"heads": (16, 32), "dims": (128, 128), "fused": True}
    inputs = run.moved(sample(rule, (1, count + steps), **form))
    whole = run.forward(rule, inputs).output[0]
    cache = with_prefixes(run, rule, inputs, range(count))
    slots = torch.arange(count, device=run.device).roll(37)
    for step in range(steps):
        at = slots[:, None] + step
        token = tokens_of(inputs, (0, at))
        joined = torch.cat([token[name] for name in "qkv"], 2)
        token |= dict(zip("qkv", joined.split([16, 16, 32], 2), strict=True))
        assert_same_bits(run.forward(rule, token, cache=cache, slots=slots).output, whole[at])
    assert cache.lengths.tolist() == [slot + steps for slot in range(count)]


def test_cuda_decode_takes_a_bounded_gate_and_negative_eigenvalues(rule, run):
    inputs = run.moved(sample(rule, (2, 70), heads=(1, 2), fused=True))
    inputs |= {"lower_bound": -5.0, "scale": 0.3, "dt_bias": None}
    inputs |= {} if rule == "gdn2" else {"allow_neg_eigval": True}
    output = decoded(run, rule, inputs, cache_for(rule, 2, inputs))
    assert_same_bits(output, run.forward(rule, inputs).output)


@pytest.mark.parametrize(("fault", "dtype"), FAULTS, ids=lambda x: getattr(x, "__name__", str(x)))
def test_cuda_decode_overflows_where_training_does(rule, fault, dtype, run):
    inputs = sample(rule, (1, CHUNK + 3), dtype=dtype, states=True)
    fault(inputs)
    inputs = run.moved(inputs)
    whole, cache = run.forward(rule, inputs), cache_for(rule, 1, inputs)
    cache.load(0, inputs["initial_state"])
    tokens = {name: x for name, x in inputs.items() if name in TOKEN_INPUTS}
    assert_same_bits(with_one_nan(decoded(run, rule, tokens, cache)), with_one_nan(whole.output))
    assert_same_bits(with_one_nan(cache.read()), with_one_nan(whole.final_state))


@pytest.mark.parametrize("count", [pytest.param(150, marks=pytest.mark.sanitize), 9000])
def test_cuda_decode_ctas_take_many_heads_around_padding(rule, count, run):
    """150 sequences of two heads give some CTAs a second head. 9000 need a second wave of CTAs."""
    inputs = run.moved(sample(rule, (1, CHUNK + 1), heads=(1, 2), dims=(8, 8), fused=True))
    whole = run.forward(rule, inputs).output[0]
    at = torch.arange(count, device=run.device) * 5 % CHUNK
    cache = with_prefixes(run, rule, inputs, at.tolist())
    slots = torch.arange(count, device=run.device).where(at % 7 > 0, -1)
    output = run.forward(rule, tokens_of(inputs, (0, at[:, None])), cache=cache, slots=slots).output
    assert_same_bits(output[:, 0], whole[at].where(slots[:, None, None] >= 0, 0))
    assert torch.equal(cache.lengths, at + (slots >= 0))
