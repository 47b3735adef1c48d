"""The kernels against the reference, over the sizes at which they change course."""

from functools import partial

import pytest
import torch

from samebits.core.testing import assert_same_bits, integers, normal
from samebits.moe import combine, dispatch, route

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def with_gradients(run, inputs):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = run(*leaves)
    results = [results] if torch.is_tensor(results) else list(results)
    upstream = normal(results[0].shape, 9).to(results[0])
    return results, torch.autograd.grad(
        results[0], [x for x in leaves if x.requires_grad], upstream
    )


def assert_matches_the_reference(run, device, *inputs):
    expected = with_gradients(partial(run, backend="reference"), inputs)
    assert_same_bits(with_gradients(run, [x.to(device) for x in inputs]), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("experts", "k", "groups", "top_groups"),
    [
        (1, 1, 1, 1),
        (33, 32, 1, 1),
        (129, 10, 3, 2),
        (64, 5, 32, 3),
        (512, 22, 2, 1),
        (1023, 8, 31, 5),
    ],
)
def test_route(experts, k, groups, top_groups, scoring, kernels, device):
    logits = (normal((5, experts), k) * 4).round() / 2  # with many ties
    options = {"scoring": scoring, "normalize": k % 2 == 0, "groups": groups}
    assert_matches_the_reference(
        partial(route, k=k, top_groups=top_groups, **options), device, logits
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "k", "experts", "dtype"),
    [
        ((1, 1), 1, 1, FP32),
        ((2, 4104), 32, 1024, BF16),
        ((65, 8), 4, 3, FP16),
        ((3, 1031), 9, 5, BF16),
    ],
)
def test_dispatch_and_combine(shape, k, experts, dtype, kernels, device):
    assert_rows_match(shape, k, experts, dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "k", "experts"),
    [
        pytest.param(512, 8, 128, marks=pytest.mark.sanitize),  # the most for one kernel
        pytest.param(4097, 1, 1024, marks=pytest.mark.sanitize),
        (20001, 7, 300),  # more chunks than a block has threads
        (70000, 2, 1),
    ],
)
def test_many_choices(tokens, k, experts, kernels, device):
    assert_rows_match((tokens, 8), k, experts, BF16, device)


def assert_rows_match(shape, k, experts, dtype, device):
    ids = integers((shape[0], k), 0, high=experts + 2) - 1
    x, weights = normal(shape, 1, dtype=dtype), normal(ids.shape, 2)
    assert_matches_the_reference(partial(dispatch, num_experts=experts), device, x, ids)
    rows, _, order = dispatch(x, ids, experts, backend="reference")
    assert_matches_the_reference(
        combine, device, normal(rows.shape, 3, dtype=dtype), weights, order
    )


@pytest.mark.gpu
@pytest.mark.sanitize
def test_an_order_that_names_no_row_gives_nan(backend, device):
    rows = torch.ones(4, 8, device=device, requires_grad=True)
    weights = torch.ones(2, 2, device=device, requires_grad=True)
    for bad in (4, 2**31 - 1, -(2**31)):
        order = torch.tensor([[0, bad], [1, 2]], dtype=torch.int32, device=device)
        result = combine(rows, weights, order)
        assert result[0].isnan().all()
        assert result[1].eq(2).all()
        assert torch.autograd.grad(result.sum(), [rows, weights])[1][0, 1].isnan()


@pytest.mark.gpu
def test_a_graph_follows_new_routing(kernels, device):
    x, logits = normal((600, 16), 0).to(device), torch.zeros(600, 16, device=device)

    def layer():
        weights, experts = route(logits, 8)
        rows, offsets, order = dispatch(x, experts, 12)
        return combine(rows, weights, order), offsets

    before, graph = layer(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer()
    logits.copy_(normal(logits.shape, 1))
    graph.replay()
    assert_same_bits(results, layer())
    assert not torch.equal(results[1], before[1])


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(kernels, device):
    tokens, width = 18_000, 15_360
    x = torch.randn(tokens, width, dtype=BF16, device=device)
    weights, experts = route(torch.randn(tokens, 16, device=device), 8)

    def there_and_back(x, weights, experts):
        leaves = [x.detach().requires_grad_(), weights.detach().requires_grad_()]
        rows, _, order = dispatch(leaves[0], experts, 16)
        result = combine(rows, leaves[1], order)
        return [each[-50:].clone() for each in (result, *torch.autograd.grad(result, leaves, x))]

    assert tokens * 8 * width > 2**31
    last = there_and_back(x[-50:], weights[-50:], experts[-50:])
    assert_same_bits(there_and_back(x, weights, experts), last)
