"""Each kind of log-prob that vLLM reports, against the trainer's logits."""

import pytest
import torch
from tiny_models import VOCABULARY, sequences

from samebits.core.testing import assert_same_bits
from samebits.logprob import log_softmax

from .checkpoints import load
from .engines import engine, generate, sampled_logprobs, training_logits, training_logprobs

PROMPTS = sequences(7, 60, 3, 12)


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("qwen3")


def rows_of(reports):
    """`[T, V]`, with -inf for the tokens that aren't reported."""
    rows = torch.full((len(reports), VOCABULARY), -torch.inf)
    for row, reported in zip(rows, reports, strict=True):
        for token, entry in reported.items():
            row[token] = entry.logprob
    return rows


def assert_reported(reports, expected, at_least):
    rows = rows_of(reports)
    assert rows.isfinite().sum(1).min() >= at_least
    assert_same_bits(rows[rows.isfinite()], expected[rows.isfinite()])


def test_raw_logprobs_ignore_the_options(folder, device):
    with engine(folder, logprobs_mode="raw_logprobs") as llm:
        options = {"temperature": 0.6, "top_k": 5, "repetition_penalty": 1.5}
        outputs = generate(llm, PROMPTS, logprobs=[0, 4, 20, 1], prompt_logprobs=3, **options)
    for output, (logits, _) in zip(
        outputs, training_logits(load(folder, device), outputs), strict=True
    ):
        expected = log_softmax(logits)
        assert_reported(output.prompt_logprobs[1:], expected[:-5], 3)
        assert_reported(output.outputs[0].logprobs, expected[-5:], 1)


def test_each_request_has_its_own_temperature(folder, device):
    temperatures = [0.7, 0, 1, 1.9]
    with engine(folder, max_logprobs=-1) as llm:
        outputs = generate(llm, PROMPTS, temperature=temperatures, logprobs=-1, prompt_logprobs=0)
    scored = training_logits(load(folder, device), outputs)
    for output, (logits, tokens), temperature in zip(outputs, scored, temperatures, strict=True):
        expected = log_softmax(logits[-5:], temperature=temperature or 1.0)
        assert_same_bits(rows_of(output.outputs[0].logprobs), expected)
        assert_reported(output.prompt_logprobs[1:], log_softmax(logits[:-5]), 1)
        assert temperature or torch.equal(logits[-5:].argmax(1), tokens[-5:])
    divided = log_softmax(scored[0][0][-5:] / 0.7)  # as vLLM's own sampler has them
    assert (divided != rows_of(outputs[0].outputs[0].logprobs)).float().mean() > 0.05


def test_filters_keep_what_vllms_do(folder, device):
    """min-p comes first, so top-p's share is of what that leaves."""
    filters = {"top_k": [5, 0, 0, 30], "top_p": [1, 0.6, 0.7, 0.8], "min_p": [0, 0, 0.3, 0.05]}
    with engine(folder, max_logprobs=-1) as llm:
        outputs = generate(llm, PROMPTS, temperature=0.8, logprobs=-1, **filters)
    scored = training_logits(load(folder, device), outputs)
    for output, (logits, tokens), k, p, min_p in zip(
        outputs, scored, *filters.values(), strict=True
    ):
        ordered, order = (logits[-5:].double() / 0.8).softmax(1).sort(descending=True)
        ordered *= (ordered >= min_p * ordered[:, :1]) & (torch.arange(VOCABULARY) < (k or 1e9))
        before = (ordered.cumsum(1) - ordered) / ordered.sum(1, keepdim=True)
        kept = ((ordered > 0) & (before < p)).gather(1, order.argsort(1))
        assert kept.gather(1, tokens[-5:, None]).all()
        assert not kept.all()
        expected = log_softmax(logits[-5:].masked_fill(~kept, -torch.inf), temperature=0.8)
        assert_same_bits(rows_of(output.outputs[0].logprobs), expected)


def test_a_bias_and_chosen_tokens_touch_only_their_request(folder, device):
    with engine(folder) as llm:
        options = {"logit_bias": [{7: 2.0}, None, None], "logprobs": [0, None, 0]}
        options["logprob_token_ids"] = [None, [3, 4, 5], None]
        outputs = generate(llm, PROMPTS[:3], temperature=0.7, **options)
    scored = training_logits(load(folder, device), outputs)
    scored[0][0][:, 7] += 2
    for output, (logits, _), count in zip(outputs, scored, (1, 3, 1), strict=True):
        expected = log_softmax(logits[-5:], temperature=0.7)
        assert_reported(output.outputs[0].logprobs, expected, count)


def test_the_sampling_mask_gives_the_trainer_the_same_distribution(folder, device):
    with engine(folder, return_sampling_mask=True) as llm:
        (output,) = generate(llm, PROMPTS[:1], temperature=0.7, top_k=8, top_p=0.8)
    ((logits, _),) = training_logits(load(folder, device), [output])
    masked = torch.full((5, VOCABULARY), -torch.inf)
    for step, kept in enumerate(output.outputs[0].sampling_mask.token_ids):
        assert len(kept) < 8
        masked[step, kept] = logits[step - 5, kept]
    assert_reported(output.outputs[0].logprobs, log_softmax(masked, temperature=0.7), 1)


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
def test_logits(mode, folder, device):
    with engine(folder, logprobs_mode=mode) as llm:
        (output,) = generate(llm, PROMPTS[:1], temperature=0.5, logprobs=2)
    ((logits, _),) = training_logits(load(folder, device), [output])
    assert_reported(output.outputs[0].logprobs, logits[-5:] * (1 if mode == "raw_logits" else 2), 2)


def test_a_nan_stays_in_its_request(folder, device):
    trainer = load(folder, device)
    embedding = trainer.model.embed_tokens.weight.detach().clone()
    embedding[1] = torch.nan
    with engine(folder) as llm:
        llm.apply_model(lambda x: x.load_weights([("model.embed_tokens.weight", embedding)]))
        spoiled, other = generate(llm, [torch.tensor([5, 1]), torch.tensor([5, 6])], seed=0)
    assert sampled_logprobs([spoiled]).isnan().all()
    assert_same_bits(sampled_logprobs([other]), training_logprobs(trainer, [other]))
