"""The number of rows stays symbolic under torch.compile and torch.export."""

import pytest
import torch

from samebits.core.testing import assert_same_bits, integers, normal
from samebits.logprob import (
    linear_token_stats,
    log_softmax,
    partial_stats,
    project,
    token_stats,
)


def per_row(targets):
    return {"mask": targets != 3, "temperature": targets * 0.1 + 0.5}


def shard(x, weight, targets):
    part = partial_stats(x, targets, vocab_offset=0, **per_row(targets))
    return part.merge([part.message]).entropy


def head(x, weight, targets):
    allowed = torch.stack([targets, targets + 1], -1)
    return linear_token_stats(x, weight, targets, allowed=allowed, **per_row(targets)).logprob


FUNCTIONS = {
    "token_stats": lambda x, _, targets: token_stats(x, targets, **per_row(targets)).logprob,
    "log_softmax": lambda x, *_: log_softmax(x, inplace_backward=True),
    "partial_stats": shard,
    "project": lambda x, weight, _: project(x, weight),
    "linear_token_stats": head,
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def inputs(*rows):
    return normal((*rows, 12), 0), normal((40, 12), 1), integers(rows, 2, high=12)


def with_gradient(function, x, *others):
    leaf = x.clone().requires_grad_()
    result = function(leaf.clone(), *others)
    return result, *torch.autograd.grad(result.sum(), leaf)


@each_function
def test_a_dozen_row_counts_compile_once(function):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in range(13, 25):
        call = inputs(2 + length % 3, length)
        with torch.compiler.set_stance("default" if length == 13 else "fail_on_recompile"):
            assert_same_bits(with_gradient(compiled, *call), with_gradient(function, *call))


@each_function
def test_export_with_a_dynamic_row_count(function):
    class Model(torch.nn.Module):
        def forward(self, x, weight, targets):
            return function(x, weight, targets)

    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Model(), inputs(5), dynamic_shapes=(rows, None, rows))
    assert_same_bits(program.module()(*inputs(9)), function(*inputs(9)))
