"""`out=` for the fused head and for statistics. test_promises.py has the other functions'."""

import dataclasses

import pytest
import torch

from samebits.core.suite import Case
from samebits.core.testing import assert_same_bits, normal, promises
from samebits.logprob import TokenStats, linear_logprob, linear_token_stats, project, token_stats
from samebits.logprob.linear.cases import head_inputs


def inputs(*names):
    head = head_inputs((2, 3), 16, 40, torch.bfloat16, 1)
    return {name: head[name] for name in names or head}


HEAD = Case("head", linear_logprob, inputs, ("hidden",))
PROJECT = Case("project", project, lambda: inputs("hidden", "weight"), ("hidden",))
LOGITS = {"logits": normal((2, 3, 40), 0), **inputs("targets")}


@pytest.mark.parametrize("case", [HEAD, PROJECT], ids=lambda case: case.name)
@pytest.mark.parametrize("promise", promises.WITH_OUT)
def test_the_head(promise, case, backend, device):
    promise(case, device)


@pytest.mark.parametrize(("run", "inputs"), [(token_stats, LOGITS), (linear_token_stats, inputs())])
def test_statistics_go_to_a_token_stats(run, inputs, backend, device):
    inputs = {name: x.to(device) for name, x in inputs.items()}
    expected = run(**inputs)
    for _ in range(3):
        out = TokenStats(*(torch.full((2, 3), torch.nan, device=device) for _ in range(4)))
        assert run(**inputs, out=out).entropy is out.entropy
        assert_same_bits(out, expected)
    with pytest.raises(TypeError, match="out must be a TokenStats"):
        run(**inputs, out=out.logprob)
    with pytest.raises(ValueError, match=r"out\.entropy must have the result's shape"):
        run(**inputs, out=dataclasses.replace(out, entropy=out.entropy[0]))
    with pytest.raises(ValueError, match="another out"):
        run(**inputs, out=dataclasses.replace(out, entropy=out.logprob))
