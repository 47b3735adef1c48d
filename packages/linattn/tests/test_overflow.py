"""A token that overflows in the kernels' 16-bit operands spoils only itself and what follows it."""

import math

import pytest
import torch

from samebits.core.testing import assert_same_bits, normal
from samebits.linattn.oracle import recurrence
from samebits.linattn.samples import cache_for, sample, tokens_of

FIRST, LENGTH, NEIGHBOUR = 41, 60, 6  # the first large token is inside a block of 16


def repeat_a_key(inputs, norm):
    large = slice(FIRST, FIRST + 4)
    inputs["k"][:, large] = inputs["k"][:, FIRST, None] * norm
    for name in inputs.keys() & {"beta", "b", "w"}:
        inputs[name][:, large] = 1


def large_update(inputs):
    repeat_a_key(inputs, 1)
    inputs["v"][:, FIRST, :, 3], inputs["v"][:, FIRST + 1, :, 3] = 40000, -40000


def large_residual(inputs):
    inputs["initial_state"][0, :, 3, 0] = 60000
    inputs["k"][:, :LENGTH, :, 0] = inputs["g"][:, :LENGTH] = 0
    inputs["k"][:, FIRST, :, 0], inputs["v"][:, FIRST, :, 3] = -1, 60000
    repeat_a_key(inputs, 1)


def large_inverse(inputs):
    repeat_a_key(inputs, 8)


def large_key(inputs):
    repeat_a_key(inputs, 1e7)


def infinite_value(inputs):
    inputs["v"][:, FIRST, :, 3] = math.inf


def nan_gate(inputs):
    inputs["g"][:, FIRST] = math.nan


FAULTS = [
    (large_update, torch.float16),
    (large_residual, torch.float16),
    (large_inverse, torch.float16),
    (large_inverse, torch.bfloat16),
    (large_key, torch.bfloat16),
    (infinite_value, torch.bfloat16),
    (nan_gate, torch.bfloat16),
]


def with_one_nan(x):
    return x.where(x.isfinite(), math.nan)


@pytest.mark.sanitize
@pytest.mark.parametrize(("fault", "dtype"), FAULTS, ids=lambda x: getattr(x, "__name__", str(x)))
def test_earlier_tokens_and_neighbours_keep_their_bits(rule, fault, dtype, kernels, run):
    inputs = sample(rule, [LENGTH, NEIGHBOUR], dtype=dtype, states=True)
    fault(inputs)
    output, state, _ = run.forward(rule, inputs)
    assert not output[:, FIRST:LENGTH].isfinite().all()

    def tokens(start, stop):
        return tokens_of(inputs, (slice(None), slice(start, stop))) | {"cu_seqlens": None}

    # The same call without the tokens from FIRST to LENGTH.
    kept = [*range(FIRST), *range(LENGTH, LENGTH + NEIGHBOUR)]
    offsets = torch.tensor([0, FIRST, len(kept)])
    clean = run.forward(rule, tokens_of(inputs, (slice(None), kept)), cu_seqlens=offsets)
    assert clean.output.isfinite().all()
    assert_same_bits((output[:, kept], state[1]), (clean.output, clean.final_state[1]))

    # From the overflow on, whatever is finite is right, and decode finds the same.
    wide = {n: x.double() if torch.is_tensor(x) else x for n, x in tokens(0, LENGTH).items()}
    exact = recurrence(**wide | {"initial_state": wide["initial_state"][:1]})[0].to(run.device)
    errors = (output[:, :LENGTH] - exact).where(output[:, :LENGTH].isfinite(), 0).abs()
    assert (errors <= 2**-4 * exact.nan_to_num(0, 0, 0).abs().cummax(1)[0].amax(3, True)).all()
    cache = cache_for(rule, 1, run.moved(inputs))
    cache.load(0, inputs["initial_state"][:1].to(run.device))
    served = [
        run.forward(rule, tokens(*span), cache=cache, initial_state=None, output_final_state=False)
        for span in ((0, LENGTH - 1), (LENGTH - 1, LENGTH))
    ]
    served = torch.cat([result.output for result in served], 1)
    assert_same_bits(with_one_nan(served), with_one_nan(output[:, :LENGTH]))


@pytest.mark.parametrize("save_states", [False, True])
def test_an_overflow_reaches_later_chunks_and_the_gradients(rule, save_states, kernels, run):
    inputs = sample(rule, (1, 66), dtype=torch.float16, states=True)
    inputs["g"] *= 0.01  # or the update might have decayed into range by the chunk's end
    large_update(inputs)
    upstream = [normal(inputs[name].shape, 1) for name in ("v", "initial_state")]
    results = run.both(rule, inputs, upstream, save_states=save_states)
    finite = torch.ones_like(results["output"], dtype=torch.bool)
    finite[:, FIRST + 1 :, :, 3] = False
    assert torch.equal(results["output"].isfinite(), finite)
    assert not results["final_state"][0, 0, 3].isfinite().any()
    assert not results["q"][:, FIRST + 2 :].isfinite().any()
