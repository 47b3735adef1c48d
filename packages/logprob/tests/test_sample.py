"""`sample`'s promises, filters, special rows and errors."""

import dataclasses
import math

import pytest
import torch

from samebits.core.testing import assert_same_bits, integers, normal, promises
from samebits.core.testing.suite_tests import promise_tests
from samebits.logprob import Sample, sample, selected_logprob
from samebits.logprob.sampling.cases import SUITE

TestPromises = promise_tests(
    SUITE,
    "plain bf16",
    "min-p fp16 odd",
    without=[  # it has no gradient
        promises.upstream_of_stride_zero_matches_dense,
        promises.backward_repeats_and_leaves_inputs_alone,
        promises.an_unused_output_acts_as_a_zero_gradient,
        promises.second_order_gradients_raise,
        promises.the_trace_shows_the_backend,
    ],
    fast=["plain bf16", "by row"],
    floats={"min-p fp16 odd": {"temperature": 0.9, "top_p": 0.9, "min_p": 0.1}},
)


def draw(logits, **options):
    seeds = torch.arange(len(logits), device=logits.device)
    return sample(logits, **{"seeds": seeds, "positions": 3} | options)


def filtered_logprob(logits, drawn, temperature):
    kept = logits.masked_fill(logits < drawn.cutoff[..., None], -math.inf)
    return selected_logprob(kept, drawn.tokens, temperature=temperature)


@pytest.mark.parametrize("name", ["by row", "masked", "min-p fp16 odd"])
def test_a_trainer_reproduces_both_logprobs(name, backend, device):
    inputs = SUITE.case(name).inputs_on(device)
    drawn = sample(**inputs)
    logits = inputs["logits"].requires_grad_()
    temperature = torch.as_tensor(inputs.get("temperature", 1.0), device=device)
    temperature = temperature.where(temperature > 0, 1.0)
    whole = selected_logprob(logits, drawn.tokens, temperature=temperature)
    kept = filtered_logprob(logits, drawn, temperature)
    assert_same_bits([whole, kept], [drawn.logprob, drawn.filtered_logprob])
    assert not torch.equal(whole, kept)

    (grad,) = torch.autograd.grad(kept.sum(), logits)
    removed = logits < drawn.cutoff[:, None]
    scaled = logits.detach().double().masked_fill(removed, -math.inf) / temperature.view(-1, 1)
    one_hot = torch.nn.functional.one_hot(drawn.tokens, logits.shape[-1])
    exact = (one_hot - scaled.softmax(-1)) / temperature.view(-1, 1)
    torch.testing.assert_close(grad, exact.to(grad.dtype))
    assert (grad[removed] == 0).all()


def test_a_batchmates_filter_changes_no_bit(backend, device):
    logits = normal((3, 1536), 1, std=2.0, dtype=torch.bfloat16).to(device)
    plain = draw(logits)
    mixed = draw(logits, top_k=torch.tensor([0, 2, 0], device=device))
    for ours, theirs in zip(vars(mixed).values(), vars(plain).values(), strict=True):
        assert_same_bits(ours[::2], theirs[::2])
    assert mixed.filtered_logprob[1] > plain.filtered_logprob[1]


def test_the_form_of_an_argument_changes_no_bit(backend, device):
    logits = normal((2, 1000), 2, std=2.0, dtype=torch.bfloat16).to(device)
    options = {"positions": -5, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.1}
    expected = draw(logits, **options)
    tensors = {name: torch.tensor(value, device=device) for name, value in options.items()}
    narrow = {name: tensors[name].int() for name in ("positions", "top_k")}
    narrow["seeds"] = torch.arange(2, dtype=torch.uint8, device=device)
    padded = torch.nn.functional.pad(logits, (0, 200), value=-math.inf)
    for same in (draw(logits, **tensors | narrow), draw(logits.float(), **options)):
        assert_same_bits(same, expected)
    assert_same_bits(draw(padded, **options), expected)


@pytest.mark.parametrize(
    ("options", "cutoff"),
    [
        ({"top_k": 1}, 3.0),
        ({"top_k": 2}, 2.0),  # and so three tokens
        ({"top_k": 4}, 0.0),
        ({"top_k": 6}, -math.inf),  # more than are finite
        ({"top_p": 0.0}, 3.0),
        ({"top_p": 0.56}, 2.0),  # the largest has 0.555
        ({"top_k": 3, "top_p": 0.56}, 3.0),  # and 0.576 of the top three
        ({"top_p": 0.999}, -1.0),
        ({"min_p": 1.0}, 3.0),
        ({"min_p": 0.5, "temperature": 2.0}, 3 + 2 * math.log(0.5)),
        ({"top_k": 40, "top_p": 1.0, "min_p": 0.0}, -math.inf),
    ],
    ids=str,
)
def test_the_cutoff(options, cutoff, backend, device):
    logits = torch.full((1, 40), -math.inf, device=device)
    logits[0, [3, 9, 20, 33, 39]] = torch.tensor([2.0, -1.0, -0.0, 3.0, 2.0], device=device)
    assert_same_bits(draw(logits, **options).cutoff, torch.tensor([cutoff]))


@pytest.mark.peers
def test_the_filters_keep_what_transformers_keeps():
    import transformers

    logits = normal((16, 2000), 3, std=3.0)
    scores = logits
    for warper in (
        transformers.TemperatureLogitsWarper(1.3),
        transformers.TopKLogitsWarper(100),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.04),
    ):
        scores = warper(None, scores)
    drawn = draw(logits, temperature=1.3, top_k=100, top_p=0.9, min_p=0.04)
    assert torch.equal(logits >= drawn.cutoff[:, None], scores.isfinite())


def test_greedy_takes_the_first_largest_logit(backend, device):
    logits = torch.zeros(2, 20_000, device=device)
    logits[0, [9000, 9001, 15_000]], logits[1, 0] = 1e-30, -0.0
    drawn = draw(logits, temperature=0, top_k=1)
    assert drawn.tokens.tolist() == [9000, 0]
    assert_same_bits(drawn.logprob, selected_logprob(logits, drawn.tokens))
    assert_same_bits(drawn.filtered_logprob, drawn.logprob)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.0}, {"top_k": 3, "top_p": 0.5}], ids=str)
def test_a_row_without_a_distribution_has_no_token(options, backend, device):
    logits = normal((4, 64), 4).to(device)
    logits[0], logits[1, 63], logits[2, 0] = -math.inf, math.nan, math.inf
    drawn = draw(logits, **options)
    assert drawn.tokens[:3].tolist() == [-1] * 3
    for values in (drawn.logprob, drawn.filtered_logprob, drawn.cutoff):
        assert values.isnan().tolist() == [True, True, True, False]


BAD_VALUES = [("temperature", -1.0), ("temperature", 1e-35), ("top_p", 1.5), ("min_p", math.nan)]


@pytest.mark.parametrize(("name", "value"), BAD_VALUES)
def test_a_bad_value_is_named(name, value, device):
    logits = torch.zeros(2, 64, device=device)
    for bad in (value, torch.tensor([0.5, value], device=device)):
        with pytest.raises(ValueError, match=f"{name} must be"):
            draw(logits, **{name: bad}, validate=device.type == "cuda")


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(("name", "value"), BAD_VALUES)
def test_an_unvalidated_bad_value_spoils_only_its_row(name, value, backend, device):
    bad = torch.tensor([0.5, value], device=device)
    drawn = draw(torch.zeros(2, 64, device=device), **{name: bad})
    assert (drawn.tokens == -1).tolist() == drawn.logprob.isnan().tolist() == [False, True]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (TypeError, {"seeds": 0}, "seeds must be a tensor"),
        (TypeError, {"seeds": torch.zeros(2)}, "seeds must have dtype"),
        (TypeError, {"positions": 1.0}, "positions must be an integer"),
        (TypeError, {"top_k": torch.ones(2)}, "top_k must have dtype"),
        (TypeError, {"top_k": True}, "top_k must be an integer"),
        (TypeError, {"temperature": None}, "temperature must be a number"),
        (ValueError, {"positions": torch.zeros(2, 1).long()}, "positions must have one value"),
        (ValueError, {"top_p": torch.ones(3)}, "top_p must have one value a row"),
    ],
)
def test_a_bad_argument_is_named(kind, options, message):
    with pytest.raises(kind, match=message):
        draw(torch.zeros(2, 64), **options)


def test_the_results_have_no_gradient():
    drawn = draw(normal((2, 64), 5).requires_grad_())
    assert not any(values.requires_grad for values in vars(drawn).values())


def test_out_receives_the_result(backend, device):
    inputs = SUITE.case("plain bf16").inputs_on(device)
    expected = sample(**inputs)
    for _ in range(3):
        out = Sample(*(torch.full_like(values, 7) for values in vars(expected).values()))
        assert sample(**inputs, out=out).tokens is out.tokens
        assert_same_bits(out, expected)
    with pytest.raises(TypeError, match="out must be a Sample"):
        sample(**inputs, out=out.tokens)
    with pytest.raises(TypeError, match=r"out\.tokens must have dtype"):
        sample(**inputs, out=dataclasses.replace(out, tokens=out.tokens.int()))
    with pytest.raises(ValueError, match="another out"):
        sample(**inputs, out=dataclasses.replace(out, cutoff=out.logprob))


@pytest.mark.gpu
def test_a_graph_reads_its_options_when_it_is_replayed(kernels, device):
    inputs = SUITE.case("by row").inputs_on(device)
    before = sample(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        drawn = sample(**inputs)
    inputs["positions"] += integers((6,), 6, high=9).to(device)
    inputs["top_k"].copy_(inputs["top_k"].roll(1))
    graph.replay()
    assert_same_bits(drawn, sample(**inputs))
    assert not torch.equal(drawn.tokens, before.tokens)
